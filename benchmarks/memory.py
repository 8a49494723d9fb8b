"""Prints how much a whole bf16 run's peak resident memory grows for each parameter, loading and export included."""

import ctypes
import dataclasses
import math
import os
import pathlib
import subprocess
import sys
import tempfile

from benchmarks import llama_shape, workloads

# So few tokens that the activations hardly count.
SMALL = dataclasses.replace(llama_shape.SMOLLM2_135M, blocks=6, length=4, tied=True)
CASES = {
    "trained": [],
    "frozen, under a LoRA adapter": ["lora.rank=1"],
    "frozen, with the adapter merged": ["lora.rank=1", "lora.export=merged"],
    "frozen in NF4": ["lora.rank=1", "model.quantize=nf4"],
}


def peak_bytes(arguments: list[str]) -> int:
    """Runs `sluice`, and returns the kernel's count of its peak memory, which covers the process to its end."""
    adopt_orphans = 36  # PR_SET_CHILD_SUBREAPER
    ctypes.CDLL(None).prctl(adopt_orphans, 1)
    # A shell in between, since a process starts with its parent's peak.
    command = ["sh", "-c", '"$@" >/dev/null & echo $!', "sh", "cli/sluice", *arguments]
    _, status, usage = os.wait4(int(subprocess.check_output(command)), 0)
    if status != 0:
        sys.exit(f"sluice {' '.join(arguments)} failed")
    return 1024 * usage.ru_maxrss


def main() -> None:
    shapes = (SMALL, dataclasses.replace(SMALL, blocks=60))
    peaks: dict[str, list[int]] = {name: [] for name in CASES}
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            job = workloads.write_job(workloads.Workload(shape, 1, 1, 1, 1, precision="bf16"), pathlib.Path(folder))
            for name, settings in CASES.items():
                peaks[name].append(peak_bytes(["worker", str(job), "train.device=cpu", *settings]))
    added = (shapes[1].blocks - shapes[0].blocks) * sum(map(math.prod, SMALL.projections().values()))
    for name, (before, after) in peaks.items():
        print(f"{name}: {(after - before) / added:.2f} bytes ({before >> 20:,} MiB to {after >> 20:,} MiB)")


if __name__ == "__main__":
    main()
