"""A training script for endings_test.py. Its argument says how it goes wrong, or else what it does besides."""

import os
import pathlib
import signal
import sys
import time

import torch
from torch import nn

import sluice

HOW, FOLDER = sys.argv[1], pathlib.Path(sys.argv[2])
RANK = int(os.environ.get("RANK", "-1"))


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        raise KeyError("no such gate")


class Block(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self is model[1] and self.calls > 20:
            if HOW == "forward":
                raise KeyError("no such gate")
            if HOW == "backward":
                x = Failing.apply(x)
            if HOW == "waiting":
                (FOLDER / "waiting").touch()
                time.sleep(600)
        return super().forward(x)


def open_pipeline():
    return sluice.Pipeline(model, batch, loss=lambda output, _: output.square().mean(), schedule="1f1b")


if HOW == "group":
    torch.distributed.init_process_group("gloo")
if HOW == "graceful":
    signal.signal(signal.SIGINT, lambda *_: (FOLDER / "asked").touch())
for _ in range(2):
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(Block(4, 4) for _ in range(3))), torch.ones(4, 4)
    pipe = open_pipeline()
    (FOLDER / f"pid {pipe.rank}").write_text(str(os.getpid()))
    while pipe.steps < (3 if HOW in ("group", "plain") else 10**9):
        if RANK == 1 and pipe.steps == 5 and HOW == "between":
            raise KeyError("no such gate")
        if RANK == 1 and pipe.steps == 5 and HOW == "early":
            sys.exit()
        pipe.forward_backward(batch)
        result = pipe.step()
        if HOW == "graceful" and result.step % 50 == 0 and (FOLDER / "asked").exists():
            (FOLDER / f"seen {pipe.rank}").touch()
        if result.step == 10:
            (FOLDER / "training").touch()
    if HOW == "group":
        torch.distributed.all_reduce(total := torch.ones(()))
        assert total == pipe.world_size
    if pipe.rank == 0:
        print(f"{pipe.world_size} ranks, {pipe.plan.schedule}, loss {result.loss:.6f}", *sys.argv[3:])
    pipe.close()
