"""Finds the BLAS library on which PyTorch's fp32 matmuls are fastest here. Run alone, it prints this process's rate."""

import os
import pathlib
import subprocess
import sys
import time

import torch

LIBRARIES = pathlib.Path("../sluice_allocators/lib")
# What to preload for each.
CANDIDATES = {
    "MKL": None,
    "MKL as on Intel": pathlib.Path("benchmarks/libmkl_as_on_intel.so"),
    "OpenBLAS": LIBRARIES / "libopenblas.so.0",
    "BLIS": LIBRARIES / "libblis.so.4",
}


def preload(name: str) -> str:
    library = CANDIDATES[name]
    return str(library.resolve(strict=True)) if library else ""


def rate() -> float:
    """GFLOP/s on the three matmuls of a linear layer, for one microbatch."""
    x, weight, gradient = torch.randn(256, 768), torch.randn(2304, 768), torch.randn(256, 2304)
    times = []
    for _ in range(30):
        start = time.perf_counter()
        for left, right in ((x, weight.T), (gradient, weight), (gradient.T, x)):
            torch.mm(left, right)
        times.append(time.perf_counter() - start)
    return 6 * len(x) * weight.numel() / min(times) / 1e9


def fastest() -> str:
    rates = {}
    for name in CANDIDATES:
        environment = os.environ | {"LD_PRELOAD": preload(name), "OMP_NUM_THREADS": "1"}
        rates[name] = float(subprocess.check_output([sys.executable, "-m", "benchmarks.blas"], env=environment))
        print(f"  PyTorch with {name}: {rates[name]:.0f} GFLOP/s on one core", flush=True)
    return max(rates, key=rates.__getitem__)


if __name__ == "__main__":
    print(rate())
