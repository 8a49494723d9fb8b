"""Times Sluice and its peers in alternation on two cores. docs/performance.md gives the method."""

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

from benchmarks import blas, llama_shape, peer, runs, tuning, workloads

LOSS_TOLERANCES = {"fp32": 1e-3, "bf16": 2e-2}
PIPELINING, TRANSFORMERS = "pipelining", "transformers"
PYTHON_WORKLOADS = ["llama", "smollm2"]

# By a table's title, its rows.
Tables = dict[str, list[dict[str, str]]]


def peer_names(workload: workloads.Workload) -> list[str]:
    is_llama = isinstance(workload.shape, llama_shape.LlamaShape)
    return [PIPELINING] * (workload.precision == "fp32" and not workload.has_experts) + [TRANSFORMERS] * is_llama


def peer_settings(runner: runs.Runner, name: str, file: pathlib.Path | None) -> runs.Settings:
    known = json.loads(file.read_text()) if file and file.exists() else {}
    key = f"{runner.name} {name}"
    if key not in known:
        known[key] = dataclasses.asdict(
            tuning.tune_pipelining(runner) if name == PIPELINING else tuning.tune_transformers(runner)
        )
        if file:
            file.write_text(json.dumps(known))
    if name == TRANSFORMERS:
        return runs.TransformersSettings(**known[key])
    return runs.PeerSettings(**known[key] | {"split": tuple(known[key]["split"])})


def alternate(
    runner: runs.Runner, peers: dict[str, runs.Settings], rounds: int, python: bool
) -> dict[str, list[runs.Run]]:
    steps = runner.workload.steps
    sides = {"Sluice": functools.partial(runner.python if python else runner.sluice, steps)}
    sides |= {name: functools.partial(runner.peer, steps, settings) for name, settings in peers.items()}
    results: dict[str, list[runs.Run]] = {name: [] for name in sides}
    for number in range(rounds):
        # The order is reversed in every other round.
        for name in list(sides)[:: -1 if number % 2 else 1]:
            results[name].append(sides[name]())
        print(
            f"  {runner.name}:",
            ", ".join(f"{name} {each[-1].step_ms:.1f} ms" for name, each in results.items()),
            flush=True,
        )
    return results


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(
    runner: runs.Runner, peers: dict[str, runs.Settings], rounds: int, peak_flops: float, tables: Tables, python: bool
) -> None:
    workload = runner.workload
    results = alternate(runner, peers, rounds, python)
    ours = results["Sluice"]
    rates = {
        name: 1000 * workload.tokens_per_step / statistics.median(run.step_ms for run in each)
        for name, each in results.items()
    }
    memory = {name: statistics.median(run.peak_memory_bytes for run in each) / 2**20 for name, each in results.items()}
    shares = {name: workload.flops_per_token * rate / (peer.RANKS * peak_flops) for name, rate in rates.items()}
    for name, settings in peers.items():
        pairs = list(zip(ours, results[name], strict=True))
        gaps = [abs(a - b) for own, theirs in pairs for a, b in zip(own.losses, theirs.losses, strict=True)]
        if not all(gap <= LOSS_TOLERANCES[workload.precision] for gap in gaps):
            sys.exit(f"{runner.name}: the losses disagree: Sluice {pairs[0][0].losses}, {name} {pairs[0][1].losses}")
        tables.setdefault("Speed", []).append(
            {
                "Workload": f"`{runner.name}`",
                "Peer": name,
                "Tokens/s, Sluice and peer": f"{rates['Sluice']:,.0f}, {rates[name]:,.0f}",
                "Ratio (range)": spread([theirs.step_ms / own.step_ms for own, theirs in pairs]),
                "Share of the fp32 peak": f"{shares['Sluice']:.0%}, {shares[name]:.0%}",
                "Peak MiB": f"{memory['Sluice']:,.0f}, {memory[name]:,.0f}",
                "Peer's best": str(settings),
                "Largest loss gap": f"{max(gaps):.0e}",
            }
        )
    if python:
        return
    tables.setdefault("The pipeline and the planner", []).append(
        {
            "Workload": f"`{runner.name}`",
            "Idle": f"{statistics.median(run.idle_fraction for run in ours):.1%}",
            "Predicted over measured time": spread([run.plan["step_ms"] / run.step_ms for run in ours]),
            "And memory": spread([run.plan["peak_memory_bytes"] / run.peak_memory_bytes for run in ours]),
        }
    )
    if isinstance(pipelining := peers.get(PIPELINING), runs.PeerSettings) and TRANSFORMERS not in peers:
        explain(runner, pipelining, rates, tables)


def explain(runner: runs.Runner, settings: runs.PeerSettings, rates: dict[str, float], tables: Tables) -> None:
    """On one process there is no schedule, so what is left of the gain there is that of the layers."""
    workload = runner.workload
    alone = dataclasses.replace(settings, schedule=peer.ALONE, split=(workload.shape.layers,))
    layers = runner.peer(workload.brief_steps, alone).step_ms / runner.sluice(workload.brief_steps, ranks=1).step_ms
    threaded = (
        1000 * workload.tokens_per_step / runner.sluice(workload.brief_steps, ranks=1, threads=peer.RANKS).step_ms
    )
    tables.setdefault("Where the gain comes from", []).append(
        {
            "Workload": f"`{runner.name}`",
            "Layers": f"{layers:.2f}",
            "Scheduling": f"{rates['Sluice'] / rates[PIPELINING] / layers:.2f}",
            "Against one process on two threads": f"{rates['Sluice'] / threaded:.2f}",
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=workloads.WORKLOADS, help="default: all in fp32")
    parser.add_argument("--rounds", type=int, default=5, help="0 only tunes the peers")
    parser.add_argument(
        "--peer-settings", type=pathlib.Path, help="an absolute path at which to keep the peers' tuning"
    )
    parser.add_argument("--python", action="store_true", help="time sluice.Pipeline on the peer's Python model")
    arguments = parser.parse_args()
    if arguments.python and not (arguments.workloads and set(arguments.workloads) <= set(PYTHON_WORKLOADS)):
        parser.error(f"--python needs some of the workloads {', '.join(PYTHON_WORKLOADS)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: peer.RANKS])
    peak_flops = float(subprocess.check_output(["benchmarks/matmul_peak"]).split()[-1]) * 1e9
    peer_blas = blas.fastest()
    tables: Tables = {}
    for name in arguments.workloads or [name for name, each in workloads.WORKLOADS.items() if each.precision == "fp32"]:
        with tempfile.TemporaryDirectory() as folder:
            runner = runs.Runner(name, workloads.WORKLOADS[name], pathlib.Path(folder), peer_blas)
            names = [PIPELINING] if arguments.python else peer_names(runner.workload)
            peers = {each: peer_settings(runner, each, arguments.peer_settings) for each in names}
            if arguments.rounds:
                compare(runner, peers, arguments.rounds, peak_flops, tables, arguments.python)
    for title, rows in tables.items():
        print(f"\n{title}\n\n| {' | '.join(rows[0])} |\n|{'---|' * len(rows[0])}")
        for row in rows:
            print(f"| {' | '.join(row.values())} |")
    print(f"\nThe fp32 matmul peak of one core is {peak_flops / 1e9:.0f} GFLOP/s. The peers use {peer_blas}.")


if __name__ == "__main__":
    main()
