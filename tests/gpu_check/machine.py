"""Starts the bundle's programs against this Python's PyTorch, on the device under test."""

import contextlib
import os
import pathlib
import subprocess
import time

import torch

from tests import harness

BUNDLE = pathlib.Path(__file__).absolute().parents[2]
DEVICE_TEST = BUNDLE / "tests/gpu_check/device_test"
TORCH = pathlib.Path(torch.__file__).parent


class NotRunError(Exception):
    """A check could not be finished, through no fault of Sluice's."""


class Machine:
    def __init__(self, device, seconds):
        self.device = device
        self.deadline = time.monotonic() + seconds
        self.gpus = torch.cuda.device_count() if device == "cuda" else 0
        self.cores = len(os.sched_getaffinity(0))
        # The programs find their libraries through this link and with no LD_LIBRARY_PATH of ours, as a user's would.
        (BUNDLE / "site").unlink(missing_ok=True)
        (BUNDLE / "site").symlink_to(TORCH.parent)
        self.variables = {"NCCL_SOCKET_IFNAME": "lo"}

    def time_left(self):
        return self.deadline - time.monotonic()

    @contextlib.contextmanager
    def limited(self, timeout):
        """Gives the lesser of `timeout` and the time that is left, and tells the two kinds of expiry apart."""
        if self.time_left() <= 0:
            raise NotRunError("no time was left")
        try:
            yield min(timeout, self.time_left())
        except subprocess.TimeoutExpired:
            if self.time_left() <= 0:
                raise NotRunError("no time was left") from None
            raise

    def shares_gpus(self, ranks):
        return 0 < self.gpus < ranks

    def run(self, command, timeout, **variables):
        """Returns the output of a program that must succeed."""
        environment = os.environ | self.variables | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with self.limited(timeout) as seconds:
            result = subprocess.run(list(map(str, command)), env=environment, timeout=seconds, check=False, **pipes)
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
            for process in processes:
                with self.limited(harness.TIMEOUT) as seconds:
                    error = process.communicate(timeout=seconds)[1]
                # The start-up check's warning would mean that the kernels were not used.
                assert process.returncode == 0, error
                assert "do not match their reference" not in error, error

    def run_steps(self, command, ranks, output, steps):
        """Ends a job once it has logged its steps, before it saves its model. Returns the ranks' error output."""
        with self.workers(command, ranks) as processes:
            while harness.steps_logged(output) < steps and processes[0].poll() is None:
                with self.limited(0):
                    time.sleep(0.1)
            for process in processes:
                process.kill()
            error = "".join(harness.finish(process)[1] for process in processes)
        assert "do not match their reference" not in error, error
        return error
