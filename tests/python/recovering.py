"""A training script for endings_test.py, which keeps snapshots. Given "dies", its last rank dies once, after step 7."""

import os
import pathlib
import signal
import sys

import torch
from torch import nn

import sluice

DIES, FOLDER = sys.argv[1] == "dies", pathlib.Path(sys.argv[2])

torch.manual_seed(0)
model, batches = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(12, 4, 4)
with sluice.Pipeline(
    model,
    batches[0],
    loss=lambda output, _: output.square().mean(),
    optimizer=lambda parameters: torch.optim.Adam(parameters, 0.1),
    settings={"failure.snapshot_every": 2},
) as pipe:
    first = pipe.recover(FOLDER) or 0
    for position in range(first, len(batches)):
        pipe.forward_backward(batches[position])
        loss = pipe.step().loss
        assert pipe.snapshot(position + 1) == (pipe.steps % 2 == 0)
        if DIES and (first, pipe.steps, pipe.rank) == (0, 7, pipe.world_size - 1):
            os.kill(os.getpid(), signal.SIGKILL)
    if pipe.rank == 0:
        print(first, loss.hex())
