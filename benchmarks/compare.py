"""Times Sluice and `torch.distributed.pipelining` in alternation on two cores. docs/performance.md gives the method."""

import argparse
import dataclasses
import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

from benchmarks import peer, runs, tuning, workloads

LOSS_TOLERANCE = 1e-3

# The columns of each table, by its title.
Cells = dict[str, dict[str, str]]


def peer_settings(runner: runs.Runner, file: pathlib.Path | None) -> runs.PeerSettings:
    known = json.loads(file.read_text()) if file and file.exists() else {}
    if runner.name not in known:
        known[runner.name] = dataclasses.asdict(tuning.tune(runner))
        if file:
            file.write_text(json.dumps(known))
    return runs.PeerSettings(**known[runner.name] | {"split": tuple(known[runner.name]["split"])})


def alternate(runner: runs.Runner, settings: runs.PeerSettings, rounds: int) -> list[tuple[runs.Run, runs.Run]]:
    sluice = functools.partial(runner.sluice, runner.workload.steps)
    pytorch = functools.partial(runner.peer, runner.workload.steps, settings)
    pairs = []
    for number in range(rounds):
        # Each goes first in every other round.
        ours, theirs = (sluice(), pytorch()) if number % 2 == 0 else (pytorch(), sluice())[::-1]
        print(f"  {runner.name}: Sluice {ours.step_ms:.1f} ms, peer {theirs.step_ms:.1f} ms", flush=True)
        pairs.append((ours, theirs))
    return pairs


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(runner: runs.Runner, settings: runs.PeerSettings, rounds: int, peak_flops: float) -> Cells:
    workload = runner.workload
    pairs = alternate(runner, settings, rounds)
    gaps = [abs(a - b) for ours, theirs in pairs for a, b in zip(ours.losses, theirs.losses, strict=True)]
    if not all(gap <= LOSS_TOLERANCE for gap in gaps):
        sys.exit(f"{runner.name}: the losses disagree: Sluice {pairs[0][0].losses}, peer {pairs[0][1].losses}")
    sides = list(zip(*pairs, strict=True))
    rates = [1000 * workload.tokens_per_step / statistics.median(run.step_ms for run in side) for side in sides]
    memory = [statistics.median(run.peak_memory_bytes for run in side) / 2**20 for side in sides]
    shares = [6 * sum(workload.shape.multiply_adds()) * rate / (peer.RANKS * peak_flops) for rate in rates]

    # On one process there is no schedule, so what is left of the gain there is that of the layers.
    alone = dataclasses.replace(settings, schedule=peer.ALONE, split=(workload.shape.layers,))
    layers = runner.peer(workload.brief_steps, alone).step_ms / runner.sluice(workload.brief_steps, ranks=1).step_ms
    threaded = (
        1000 * workload.tokens_per_step / runner.sluice(workload.brief_steps, ranks=1, threads=peer.RANKS).step_ms
    )
    return {
        "Speed": {
            "Sluice tokens/s": f"{rates[0]:,.0f}",
            "Peer tokens/s": f"{rates[1]:,.0f}",
            "Ratio (range)": spread([theirs.step_ms / ours.step_ms for ours, theirs in pairs]),
            "Peer's best": str(settings),
            "Largest loss gap": f"{max(gaps):.0e}",
        },
        "Where the gain comes from": {
            "Layers": f"{layers:.2f}",
            "Scheduling": f"{rates[0] / rates[1] / layers:.2f}",
            "Share of peak, Sluice and peer": f"{shares[0]:.0%}, {shares[1]:.0%}",
            "Idle": f"{statistics.median(run.idle_fraction for run in sides[0]):.1%}",
            "Against one process on two threads": f"{rates[0] / threaded:.2f}",
        },
        "Memory and the planner": {
            "Sluice MiB": f"{memory[0]:,.0f}",
            "Peer MiB": f"{memory[1]:,.0f}",
            "Ratio": f"{memory[0] / memory[1]:.2f}",
            "Predicted over measured time": spread([run.plan["step_ms"] / run.step_ms for run in sides[0]]),
            "And memory": spread([run.plan["peak_memory_bytes"] / run.peak_memory_bytes for run in sides[0]]),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=workloads.WORKLOADS, help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="0 only tunes the peer")
    parser.add_argument(
        "--peer-settings", type=pathlib.Path, help="an absolute path at which to keep the peer's tuning"
    )
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: peer.RANKS])
    peak_flops = float(subprocess.check_output(["benchmarks/matmul_peak"]).split()[-1]) * 1e9 if arguments.rounds else 0
    rows = {}
    for name in arguments.workloads or workloads.WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            runner = runs.Runner(name, pathlib.Path(folder))
            settings = peer_settings(runner, arguments.peer_settings)
            if arguments.rounds:
                rows[name] = compare(runner, settings, arguments.rounds, peak_flops)
    for title, columns in next(iter(rows.values()), {}).items():
        print(f"\n{title}\n\n| Workload | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for name, cells in rows.items():
            print(f"| `{name}` | {' | '.join(cells[title].values())} |")
    if rows:
        print(f"\nThe matrix-product peak of one core is {peak_flops / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
