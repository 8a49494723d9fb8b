"""Starts the bundle's programs against this Python's PyTorch, on the device under test."""

import contextlib
import os
import pathlib
import subprocess

import torch

from tests import harness

BUNDLE = pathlib.Path(__file__).absolute().parents[2]
TORCH = pathlib.Path(torch.__file__).parent


class Machine:
    def __init__(self, device):
        self.device = device
        self.gpus = torch.cuda.device_count() if device == "cuda" else 0
        self.cores = len(os.sched_getaffinity(0))
        folders = [BUNDLE / "lib", TORCH / "lib", *sorted(TORCH.parent.glob("nvidia/*/lib"))]
        # The driver may be on the existing path.
        folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
        self.variables = {"LD_LIBRARY_PATH": ":".join(map(str, folders)), "NCCL_SOCKET_IFNAME": "lo"}

    def shares_gpus(self, ranks):
        return 0 < self.gpus < ranks

    def run(self, command, timeout, **variables):
        """Returns the output of a program that must succeed."""
        environment = os.environ | self.variables | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        result = subprocess.run(list(map(str, command)), env=environment, timeout=timeout, check=False, **pipes)
        assert result.returncode == 0, f"exit code {result.returncode}\n{result.stdout[-4000:]}"
        return result.stdout

    @contextlib.contextmanager
    def workers(self, command, ranks, device_flag="train.device"):
        """Starts a job. Ranks that have to share a GPU pose as separate hosts."""

        def variables(rank):
            apart = {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"}
            return self.variables | (apart if self.shares_gpus(ranks) else {})

        with harness.workers([*command, f"{device_flag}={self.device}"], ranks, variables_of=variables) as processes:
            yield processes

    def run_job(self, command, ranks, **options):
        with self.workers(command, ranks, **options) as processes:
            for code, error in map(harness.finish, processes):
                assert code == 0, error
