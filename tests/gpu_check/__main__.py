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
from tests.gpu_check.machine import Machine

# Checks that have not started by then fail, so that a machine on which everything hangs still gives a report.
DEADLINE = time.monotonic() + 540


def attempt(name, check, machine):
    start = time.monotonic()
    try:
        assert start < DEADLINE, "no time was left"
        with tempfile.TemporaryDirectory() as folder:
            passed, note = True, check(machine, pathlib.Path(folder))
    except Exception:
        passed, note = False, traceback.format_exc()
    verdict = f"{'ok  ' if passed else 'FAIL'} {name} ({time.monotonic() - start:.0f} s)"
    print(f"{verdict}: {note}\n" if note else f"{verdict}\n", end="", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries everything but the GPU")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the checks whose names this finds")
    arguments = parser.parse_args()
    machine = Machine(arguments.device)
    if machine.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device=cpu tries everything else")
    hardware = f"{machine.gpus} x {torch.cuda.get_device_name()}" if machine.gpus else "no GPU"
    print(f"PyTorch {torch.__version__}, {hardware}, {machine.cores} cores", flush=True)

    checks = {name: check for name, check in correctness.checks(machine).items() if re.search(arguments.only, name)}
    with concurrent.futures.ThreadPoolExecutor(min(4, max(2, machine.cores // 4))) as pool:
        results = list(pool.map(lambda item: attempt(*item, machine), checks.items()))
    # Alone, since they are timed. Most processors have no bf16 to time.
    for precision in speed.PRECISIONS if machine.gpus else ["fp32"]:
        if re.search(arguments.only, name := f"speed in {precision}"):
            results.append(attempt(name, functools.partial(speed.compare, precision), machine))
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    sys.exit(0 if results and all(results) else 1)


main()
