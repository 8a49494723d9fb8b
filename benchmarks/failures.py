"""What a kill, a freeze and a save cost Sluice, and what the first two do to torch.distributed.pipelining."""

import argparse
import contextlib
import json
import os
import pathlib
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch.distributed

from benchmarks import peer, workloads

ENDLESS = ["train.steps=1000000", "parallel.pipeline=2", "train.device=cpu"]
NO_SNAPSHOTS = "failure.snapshot_every=0"


@contextlib.contextmanager
def started(*command: object) -> Iterator["subprocess.Popen[str]"]:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def seconds_until(condition: Callable[[], bool], limit: float = 600) -> float | None:
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start > limit:
            return None
        time.sleep(0.005)
    return time.monotonic() - start


def steps(folder: pathlib.Path) -> list[float]:
    path = folder / "out/metrics.jsonl"
    return [json.loads(line)["step_ms"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def sluice_fault(job: pathlib.Path, victim: int, fate: signal.Signals) -> tuple[float, float]:
    """Seconds until the failure is named, and until the first step of the restarted job begins."""
    shutil.rmtree(job.parent / "out", ignore_errors=True)
    with started("cli/sluice", "run", job, *ENDLESS, "checkpoint.every=0", "failure.snapshot_every=1") as supervisor:
        assert supervisor.stdout
        assert supervisor.stderr
        seconds_until(lambda: len(steps(job.parent)) >= 5)
        workers = pathlib.Path(f"/proc/{supervisor.pid}/task/{supervisor.pid}/children").read_text().split()
        start = time.monotonic()
        os.kill(int(workers[victim]), fate)
        assert supervisor.stderr.readline().startswith(f"sluice: rank {victim} ")
        named = time.monotonic() - start
        assert any(line.startswith("Resuming") for line in supervisor.stdout)
        return named, time.monotonic() - start


def peer_fault(folder: pathlib.Path, fate: signal.Signals, patience: float) -> str:
    (folder / "store").unlink(missing_ok=True)
    command = [
        sys.executable,
        "-m",
        "benchmarks.peer",
        folder,
        "--steps=10",
        "--schedule=1F1B",
        "--split",
        9,
        9,
    ]
    with started(*command, "--rank=0") as victim, started(*command, "--rank=1") as survivor:
        assert survivor.stdout
        assert survivor.stderr
        survivor.stdout.readline()
        victim.send_signal(fate)
        waited = seconds_until(lambda: survivor.poll() is not None, patience)
        if waited is None:
            return f"still waits after {patience:.0f} s; its timeout is {torch.distributed.default_pg_timeout}"
        return f"ends after {waited:.1f} s with: {survivor.stderr.read().strip().splitlines()[-1]}"


def save_cost(job: pathlib.Path, saves: int) -> str:
    """The time between two steps' lines, less the second step's own, is what the loop stood still for."""
    ends: list[float] = []
    with started("cli/sluice", "run", job, *ENDLESS, "checkpoint.every=2", "checkpoint.keep=1", NO_SNAPSHOTS):
        while len(ends) < 2 * saves + 2:
            assert seconds_until(lambda: len(steps(job.parent)) > len(ends))
            ends.append(1000 * time.monotonic())
    times = steps(job.parent)
    after_saves = range(2, len(ends), 2)
    plain = statistics.median(times[1 : len(ends) : 2])
    stall = statistics.median(ends[i] - ends[i - 1] - times[i] for i in after_saves)
    slowed = statistics.median(times[i] - (times[i - 1] + times[i + 1]) / 2 for i in after_saves)
    return (
        f"A step takes {plain:,.0f} ms. A save stalls training for {stall:,.0f} ms, {stall / plain:.1%} of a step, and "
        f"its writing slows the next step by {slowed:,.0f} ms, {slowed / plain:.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--patience", type=float, default=60, help="how many seconds to watch a peer that hangs")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: peer.RANKS])
    with tempfile.TemporaryDirectory() as name:
        job = workloads.write_job(workloads.WORKLOADS["small"], pathlib.Path(name))
        for fate in (signal.SIGKILL, signal.SIGSTOP):
            named, resumed = zip(*(sluice_fault(job, turn % 2, fate) for turn in range(arguments.rounds)), strict=True)
            print(f"{fate.name}: Sluice names the rank after {min(named):.1f} to {max(named):.1f} s, ", end="")
            print(f"and trains again after {min(resumed):.1f} to {max(resumed):.1f} s.")
            print(f"{fate.name}: the peer {peer_fault(job.parent, fate, arguments.patience)}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        print(save_cost(workloads.write_job(workloads.WORKLOADS["gpt2"], pathlib.Path(name)), arguments.rounds))


if __name__ == "__main__":
    main()
