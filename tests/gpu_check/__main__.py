"""Checks Sluice on this machine's GPUs, with this Python's PyTorch. It needs no network."""

import argparse
import concurrent.futures
import functools
import pathlib
import re
import sys
import tempfile
import time
import traceback

import torch

from tests.gpu_check import correctness, speed
from tests.gpu_check.machine import Machine, NotRunError

# Checks run in the order of the first of these that finds their name, so that a time limit cuts the least valuable.
# Those marked True are timed, and so run alone.
ORDER = [
    ("^libraries|^kernels in bf16", True),
    ("^kernels|^Bf16Test|OperationsTest|^LlamaTrainingTest", False),
    ("^speed of (Qwen 2.5 0.5B|a small)", True),
    ("^(gradients|memory|resume|recovery|doctor|kill|verify|bench|python)", False),
    ("^speed", True),
    ("", False),
]


def attempt(machine, name, check):
    """Returns the verdict."""
    start = time.monotonic()
    try:
        with machine.limited(0), tempfile.TemporaryDirectory() as folder:
            if name.startswith("speed"):
                print(f"{name}:", flush=True)
            verdict, note = "passed", check(machine, pathlib.Path(folder))
    except NotRunError as reason:
        verdict, note = "not run", str(reason)
    except Exception:
        verdict, note = "FAILED", traceback.format_exc()
    line = f"{verdict:7} {name} ({time.monotonic() - start:.0f} s)"
    print(f"{line}: {note}\n" if note else f"{line}\n", end="", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries everything but the GPU")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the checks whose names this finds")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit (default: 9)")
    arguments = parser.parse_args()
    machine = Machine(arguments.device, 60 * arguments.minutes)
    if machine.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device=cpu tries everything else")
    hardware = f"{machine.gpus} x {torch.cuda.get_device_name()}" if machine.gpus else "no GPU"
    print(f"PyTorch {torch.__version__}, {hardware}, {machine.cores} cores", flush=True)

    checks = correctness.checks(machine)
    checks |= {
        f"speed of {name}": functools.partial(speed.compare, *each)
        for name, each in speed.WORKLOADS[machine.device].items()
    }
    smallest, _ = next(iter(speed.WORKLOADS[machine.device].values()))
    checks["speed of snapshots"] = functools.partial(speed.snapshots, smallest)
    checks = {name: check for name, check in checks.items() if re.search(arguments.only, name)}
    verdicts = []
    for pattern, timed in ORDER:
        names = [name for name in checks if re.search(pattern, name)]
        with concurrent.futures.ThreadPoolExecutor(1 if timed else min(8, max(2, machine.cores // 2))) as pool:
            verdicts += pool.map(functools.partial(attempt, machine), names, [checks.pop(name) for name in names])
    print(f"{verdicts.count('passed')} passed, {verdicts.count('FAILED')} failed, {verdicts.count('not run')} not run")
    if machine.time_left() <= 0:
        print("The time ran out. Raise --minutes, or pick the rest with --only.")
    sys.exit(0 if set(verdicts) == {"passed"} else 1)


main()
