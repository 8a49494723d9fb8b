"""What snapshots cost, and the goodput of a job that loses a rank again and again."""

import argparse
import contextlib
import itertools
import os
import pathlib
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator

from benchmarks import peer, workloads
from benchmarks.failures import ENDLESS, NO_SNAPSHOTS, seconds_until, started, steps

FROM_MEMORY = ["checkpoint.every=0"]


@contextlib.contextmanager
def training(job: pathlib.Path, settings: list[str]) -> Iterator[int]:
    """Yields the id of `sluice run`, once the job has taken its first step."""
    shutil.rmtree(job.parent / "out", ignore_errors=True)
    with started("cli/sluice", "run", job, *ENDLESS, *settings) as supervisor:
        assert seconds_until(lambda: bool(steps(job.parent)))
        yield supervisor.pid


def workers_of(supervisor: int) -> list[int]:
    return list(map(int, pathlib.Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()))


def newest_snapshot(supervisor: int) -> int:
    """Its serial, which counts the snapshots."""
    variables = pathlib.Path(f"/proc/{workers_of(supervisor)[0]}/environ").read_text().split("\0")
    folder = pathlib.Path(dict(each.split("=", 1) for each in variables if each)["SLUICE_SNAPSHOT_FOLDER"])
    return max((int(share.name.split("-")[0]) for share in folder.glob("*/*")), default=0)


def snapshot_cost(job: pathlib.Path, seconds: float, least: int) -> str:
    """The cost is all the time outside the steps, and what the steps after a snapshot take beyond the others."""
    with training(job, FROM_MEMORY) as supervisor:
        ends, serials = [time.monotonic()], [0]
        while ends[-1] - ends[0] < seconds or serials[-1] < least:
            assert seconds_until(lambda: len(steps(job.parent)) > len(ends))
            ends.append(time.monotonic())
            # A snapshot of the step that has just ended may have begun, and counts with the next.
            time.sleep(steps(job.parent)[-1] / 2000)
            serials.append(newest_snapshot(supervisor))
        assert seconds_until(lambda: len(steps(job.parent)) > len(ends))
        total = time.monotonic() - ends[0]
    times = [each / 1000 for each in steps(job.parent)[1 : len(ends) + 1]]
    after = [spent for spent, (old, new) in zip(times[1:], itertools.pairwise(serials), strict=True) if new > old]
    return (
        f"{serials[-1]} snapshots in {len(times)} steps and {total:.0f} s. The job stood still for "
        f"{1 - sum(times) / total:.2%} of the time. The median step took {1000 * statistics.median(times):.0f} ms, and "
        f"{1000 * statistics.median(after):.0f} ms after a snapshot."
    )


def steps_per_second(job: pathlib.Path, settings: list[str], interval: float, kills: int, *, calm: bool) -> float:
    """Each kill has the time to recover and train on, so that the steps that it costs are all counted."""
    with training(job, settings) as supervisor:
        start = time.monotonic()
        for turn in range(kills):
            time.sleep(start + (turn + 0.5) * interval - time.monotonic())
            if not calm:
                os.kill(workers_of(supervisor)[turn % 2], signal.SIGKILL)
        time.sleep(start + kills * interval - time.monotonic())
        return (len(steps(job.parent)) - 1) / (time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--interval", type=float, default=15, help="the seconds between kills")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: peer.RANKS])
    for name in ("small", "gpt2"):
        with tempfile.TemporaryDirectory() as folder:
            job = workloads.write_job(workloads.WORKLOADS[name], pathlib.Path(folder))
            print(f"{name}: {snapshot_cost(job, seconds=30, least=3)}", flush=True)
            if name != "small":
                continue
            timing = arguments.interval, arguments.kills
            calm = steps_per_second(job, [*FROM_MEMORY, NO_SNAPSHOTS], *timing, calm=True)
            for source, settings in {
                "snapshots": FROM_MEMORY,
                "a checkpoint every 10 steps": [NO_SNAPSHOTS, "checkpoint.every=10"],
                "a checkpoint every step": [NO_SNAPSHOTS, "checkpoint.every=1"],
            }.items():
                goodput = steps_per_second(job, [*settings, "failure.max_restarts=1000"], *timing, calm=False) / calm
                print(f"{name}: goodput with {source}: {goodput:.1%}", flush=True)


if __name__ == "__main__":
    main()
