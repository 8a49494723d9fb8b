"""A training script for endings_test.py, which keeps snapshots.

Given "dies", its last rank dies once, after step 7. Given "twice", it has first reported a fault of its GPU at step 1,
and has then trained for ten seconds.
"""

import os
import pathlib
import signal
import sys
import time

import torch
from torch import nn

import sluice

HOW, FOLDER = sys.argv[1], pathlib.Path(sys.argv[2])


def loss_of(output, _):
    if HOW == "twice" and os.environ["SLUICE_ATTEMPT"] == "0" and armed:
        error = torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        error.error_code = 214
        raise error
    return output.square().mean()


armed = False
torch.manual_seed(0)
model, batches = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(12, 4, 4)
with sluice.Pipeline(
    model,
    batches[0],
    loss=loss_of,
    optimizer=lambda parameters: torch.optim.Adam(parameters, 0.1),
    settings={"failure.snapshot_every": 2},
) as pipe:
    first = pipe.recover(FOLDER) or 0
    armed = True
    for position in range(first, len(batches)):
        pipe.forward_backward(batches[position])
        loss = pipe.step().loss
        if (HOW, pipe.steps) == ("twice", 5):
            time.sleep(10)
        assert pipe.snapshot(position + 1) == (pipe.steps % 2 == 0)
        if HOW != "lives" and (first, pipe.steps, pipe.rank) == (0, 7, pipe.world_size - 1):
            os.kill(os.getpid(), signal.SIGKILL)
    if pipe.rank == 0:
        print(first, loss.hex())
