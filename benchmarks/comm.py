"""Times Sluice's transfers and all-reduce and Gloo's in alternation. docs/performance.md gives the method."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

OPERATIONS = ["transfer", "all-reduce"]
SIZES = [1 << power for power in range(10, 27, 2)]
TRIAL_SECONDS = 0.25
RUN_TIMEOUT_S = 600

# Microseconds, by operation and size.
Times = dict[tuple[str, int], float]


def ping_pong(tensor: torch.Tensor) -> None:
    rank = dist.get_rank()
    for sender in range(2):
        if rank == sender:
            dist.send(tensor, 1 - rank)
        else:
            dist.recv(tensor, 1 - rank)


def seconds_per_call(call: Callable[[], object], calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def gloo_rank(rank: int, store: str, pin: bool) -> None:
    """Rank 0 prints what `sluice bench comm --json` would."""
    if pin:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for operation in OPERATIONS:
        for size in SIZES:
            call = functools.partial(ping_pong if operation == "transfer" else dist.all_reduce, torch.zeros(size // 4))
            call()
            calls = torch.tensor(max(5, int(TRIAL_SECONDS / seconds_per_call(call, 3))))
            dist.broadcast(calls, 0)
            microseconds = 1e6 * seconds_per_call(call, int(calls)) / (2 if operation == "transfer" else 1)
            if rank == 0:
                print(json.dumps({"operation": operation, "bytes": size, "microseconds": microseconds}))
    dist.destroy_process_group()


def run(*commands: list[str]) -> Times:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment))
            stack.callback(processes[-1].kill)
        output = "".join(process.communicate(timeout=RUN_TIMEOUT_S)[0] for process in processes)
    if any(process.returncode for process in processes):
        sys.exit(f"{commands[0]} failed")
    return {(row["operation"], row["bytes"]): row["microseconds"] for row in map(json.loads, output.splitlines())}


def run_sluice() -> Times:
    lists = [f"--operations={','.join(OPERATIONS)}", f"--sizes={','.join(map(str, SIZES))}"]
    return run(["cli/sluice", "bench", "comm", "--ranks=2", "--device=cpu", "--json", *lists])


def run_gloo() -> Times:
    """For each row, the better of pinned and unpinned."""
    runs = []
    for pin in (["--pin"], []):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(
                run(*([sys.executable, __file__, f"--rank={r}", f"--store={folder}/s", *pin] for r in range(2)))
            )
    return {row: min(times[row] for times in runs) for row in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    parser.add_argument("--pin", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank is not None:
        return gloo_rank(arguments.rank, arguments.store, arguments.pin)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    pairs = [
        (run_sluice(), run_gloo()) if i % 2 == 0 else (run_gloo(), run_sluice())[::-1] for i in range(arguments.rounds)
    ]
    print("| Operation | Size | Sluice µs | Gloo µs | Share of Gloo's time (range) |\n|---|---|---|---|---|")
    for row in pairs[0][0]:
        ours, theirs = (statistics.median(times[row] for times in side) for side in zip(*pairs, strict=True))
        shares = [sluice[row] / gloo[row] for sluice, gloo in pairs]
        size = f"{row[1] >> 20} MiB" if row[1] >> 20 else f"{row[1] >> 10} KiB"
        spread = f"{statistics.median(shares):.3f} ({min(shares):.3f} to {max(shares):.3f})"
        print(f"| {row[0]} | {size} | {ours:,.1f} | {theirs:,.1f} | {spread} |")


if __name__ == "__main__":
    main()
