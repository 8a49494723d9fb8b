"""A job whose workers are started one by one, as by a launcher that restarts none of them."""

import contextlib
import json
import os
import signal
import subprocess
import time

from tests import harness
from tests.cluster.hosts import enter

ENDLESS = ["train.steps=1000000000", "data.shuffle=true"]
QUICK = ["checkpoint.every=0", "failure.snapshot_every=1", "failure.heartbeat_timeout=1s"]


class Workers(contextlib.AbstractContextManager):
    """`hosts` has the host of each rank, or None for this machine."""

    def __init__(self, job, hosts, *settings, program=(harness.SLUICE, "worker"), output=None):
        self.job, self.hosts, self.settings = job, hosts, [*ENDLESS, *QUICK, *settings]
        self.program, self.output = program, output or job.parent / "out"
        self.processes = {}
        for rank in range(len(hosts)):
            self.start(rank)

    def start(self, rank, *settings):
        host, first = self.hosts[rank], self.hosts[0]
        variables = {"RANK": rank, "WORLD_SIZE": len(self.hosts), "MASTER_ADDR": first.address if host else "127.0.0.1"}
        command = [*(enter(host.pid) if host else []), *self.program, self.job, f"output={self.output}"]
        with (self.job.parent / f"worker-{rank}.log").open("a") as log:
            self.processes[rank] = subprocess.Popen(
                list(map(str, [*command, *self.settings, *settings])),
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=log,
                stderr=log,
            )

    def kill(self, *ranks):
        for rank in ranks:
            self.processes[rank].kill()
        for rank in ranks:
            self.processes[rank].wait()

    def freeze(self, rank):
        self.processes[rank].send_signal(signal.SIGSTOP)

    def wake(self, rank):
        self.processes[rank].send_signal(signal.SIGCONT)

    def log(self, *ranks):
        return "".join((self.job.parent / f"worker-{rank}.log").read_text() for rank in ranks or self.processes)

    def tails(self):
        return "\n".join(f"== worker {rank}\n{self.log(rank)[-1500:]}" for rank in self.processes)

    def last_line(self):
        """Of metrics.jsonl."""
        with contextlib.suppress(FileNotFoundError, IndexError), (self.output / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
            return json.loads(file.read().split(b"\n")[-2])
        return {"step": 0, "idle_fraction": []}

    def wait(self, condition):
        deadline = time.monotonic() + harness.TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, f"it hangs\n{self.tails()}"
            time.sleep(0.002)

    def train(self, ranks=None, steps=5, meanwhile=lambda: None):
        """Waits for new steps on that many ranks, or on all. Returns the lowest step that the log went back to."""
        first = lowest = self.last_line()["step"]

        def is_done():
            nonlocal first, lowest
            meanwhile()
            line = self.last_line()
            lowest = min(lowest, line["step"])
            if len(line["idle_fraction"]) != (ranks or len(self.hosts)):
                first = max(first, line["step"])
            return line["step"] >= first + steps

        self.wait(is_done)
        return lowest

    def status(self, *options):
        host = self.hosts[0]
        command = [*(enter(host.pid) if host else []), harness.SLUICE, "status", self.output, *options]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout

    def stop(self):
        """Stops the job, and returns each worker's exit code."""
        next(each for each in self.processes.values() if each.poll() is None).terminate()
        self.wait(lambda: all(each.poll() is not None for each in self.processes.values()))
        return [each.returncode for each in self.processes.values()]

    def __exit__(self, *_):
        self.kill(*self.processes)


def check_bits(job, output, *settings):
    """Finishes a job that has been stopped, and compares it with one that ran on a single stage, undisturbed."""
    losses = [(line["step"], line["loss"]) for line in harness.metrics(output)]
    for folder in (output, job.parent / "calm"):
        command = [harness.SLUICE, "run", job, f"output={folder}", *ENDLESS, f"train.steps={len(losses)}", *settings]
        subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    assert losses == [(line["step"], line["loss"]) for line in harness.metrics(job.parent / "calm")]
    assert harness.weights(output) == harness.weights(job.parent / "calm")
