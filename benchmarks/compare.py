"""Times Sluice and `torch.distributed.pipelining` in alternation on two cores. docs/performance.md gives the method."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile

from benchmarks import peer, workloads

LOSS_TOLERANCE = 1e-3
RUN_TIMEOUT_S = 1800


@dataclasses.dataclass(frozen=True)
class PeerSettings:
    schedule: str
    split: tuple[int, ...]
    pinned: bool = True

    def __str__(self) -> str:
        return f"{self.schedule} {list(self.split)}{'' if self.pinned else ', unpinned'}"

    def neighbours(self) -> list["PeerSettings"]:
        """Those with one cut moved by one layer, and the one with the other pinning."""
        s = self.split
        moved = [(*s[:cut], s[cut] + by, s[cut + 1] - by, *s[cut + 2 :]) for cut in range(len(s) - 1) for by in (-1, 1)]
        return [
            *(dataclasses.replace(self, split=each) for each in moved if min(each) > 0),
            dataclasses.replace(self, pinned=not self.pinned),
        ]


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    step_ms: float  # the median after warm-up


class Bench:
    def __init__(self, name: str, folder: pathlib.Path) -> None:
        self.name = name
        self.folder = folder
        self.workload = workloads.WORKLOADS[name]
        self.job = workloads.write_job(self.workload, folder)

    def _parse(self, text: str) -> Run:
        steps = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
        timed = [step["step_ms"] for step in steps[self.workload.warm_up_steps :]]
        return Run([step["loss"] for step in steps], statistics.median(timed))

    def run_sluice(self) -> Run:
        command = ["cli/sluice", "run", str(self.job), f"parallel.pipeline={peer.RANKS}", "train.device=cpu"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=RUN_TIMEOUT_S)
        run = self._parse((self.folder / "out/metrics.jsonl").read_text())
        shutil.rmtree(self.folder / "out")
        return run

    def run_peer(self, settings: PeerSettings, steps: int) -> Run:
        (self.folder / "store").unlink(missing_ok=True)
        command = [sys.executable, "-m", "benchmarks.peer", self.name, str(self.folder), f"--steps={steps}"]
        command += [
            f"--schedule={settings.schedule}",
            "--split",
            *map(str, settings.split),
            *["--pin"] * settings.pinned,
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank in range(peer.RANKS):
                ranks.append(
                    subprocess.Popen([*command, f"--rank={rank}"], stdout=subprocess.PIPE, text=True, env=environment)
                )
                stack.callback(ranks[-1].kill)
            output = "".join(process.communicate(timeout=RUN_TIMEOUT_S)[0] for process in ranks)
        if any(process.returncode for process in ranks):
            sys.exit(f"the peer failed with {settings}")
        return self._parse(output)

    def balanced_split(self, placement: tuple[int, ...]) -> tuple[int, ...]:
        """The split that best evens out the arithmetic of the ranks and of the stages."""
        costs = self.workload.shape.multiply_adds()

        def unevenness(bounds: tuple[int, ...]) -> int:
            stages = [sum(costs[first:end]) for first, end in itertools.pairwise(bounds)]
            ranks = [sum(c for c, holder in zip(stages, placement, strict=True) if holder == r) for r in set(placement)]
            return max(ranks) + max(stages)

        cuts = itertools.combinations(range(1, len(costs)), len(placement) - 1)
        best = min(((0, *each, len(costs)) for each in cuts), key=unevenness)
        return tuple(end - first for first, end in itertools.pairwise(best))

    def tune_peer(self) -> PeerSettings:
        """Times every schedule at its balanced split, then the winner's neighbours for as long as one is faster."""
        times: dict[PeerSettings, list[float]] = {}

        def measure(settings: PeerSettings) -> float:
            step_ms = self.run_peer(settings, self.workload.warm_up_steps + self.workload.timed_steps // 2).step_ms
            print(f"  {self.name}: peer with {settings}: {step_ms:.1f} ms", flush=True)
            times.setdefault(settings, []).append(step_ms)
            return statistics.mean(times[settings])

        untried = [PeerSettings(name, self.balanced_split(placement)) for name, placement in peer.PLACEMENTS.items()]
        while untried:
            for settings in untried:
                measure(settings)
            untried = [each for each in min(times, key=times.__getitem__).neighbours() if each not in times]
        # One lucky run should not decide, so the best three run again.
        return min(sorted(times, key=times.__getitem__)[:3], key=measure)

    def compare(self, rounds: int) -> str:
        """Returns the workload's row of the table."""
        settings = self.tune_peer()
        run_peer = functools.partial(self.run_peer, settings, self.workload.steps)
        pairs = []
        for number in range(rounds):
            # Each goes first in every other round.
            ours, theirs = (self.run_sluice(), run_peer()) if number % 2 == 0 else (run_peer(), self.run_sluice())[::-1]
            print(f"  {self.name}: Sluice {ours.step_ms:.1f} ms, peer {theirs.step_ms:.1f} ms", flush=True)
            pairs.append((ours, theirs))
        gaps = [abs(a - b) for ours, theirs in pairs for a, b in zip(ours.losses, theirs.losses, strict=True)]
        if not all(gap <= LOSS_TOLERANCE for gap in gaps):
            sys.exit(f"{self.name}: the losses disagree: Sluice {pairs[0][0].losses}, peer {pairs[0][1].losses}")
        ratios = [theirs.step_ms / ours.step_ms for ours, theirs in pairs]
        rates = [
            1000 * self.workload.tokens_per_step / statistics.median(run.step_ms for run in runs)
            for runs in zip(*pairs, strict=True)
        ]
        return (
            f"| `{self.name}` | {rates[0]:,.0f} | {rates[1]:,.0f} | {settings} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {max(gaps):.0e} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=workloads.WORKLOADS, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: peer.RANKS])
    rows = []
    for name in arguments.workloads or workloads.WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(Bench(name, pathlib.Path(folder)).compare(arguments.rounds))
    print("\n| Workload | Sluice tokens/s | Peer tokens/s | Peer's best | Ratio (range) | Largest loss gap |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
