"""A job over the NCCL double loses a rank, goes on without it, and takes it back."""

import pytest

from tests import harness
from tests.cluster.workers import Workers

WORKER = ["tests/fake_gpu/worker", "train"]
SETTINGS = ["train.precision=bf16", "train.deterministic=true", "failure.heartbeat_timeout=5s"]
# A snapshot is copied from the device on all of a rank's threads.
SETTINGS += ["train.threads=2"]


@pytest.mark.parametrize("abort_hangs", [False, True])
def test_the_bits_are_those_of_an_undisturbed_job(tmp_path, monkeypatch, abort_hangs):
    if abort_hangs:
        monkeypatch.setenv("FAKE_GPU_ABORT_HANGS", "1")
    job = harness.write_job(tmp_path)
    with Workers(job, [None] * 3, *SETTINGS, "failure.min_ranks=2", program=WORKER) as workers:
        workers.train(3, steps=2)
        workers.kill(0)
        assert workers.train(2, steps=2) > 0
        workers.start(0)
        workers.train(3, steps=2)
        assert workers.stop() == [75] * 3
    assert workers.log().count("from a snapshot") == 2
    lines = harness.metrics(workers.output)
    with Workers(job, [None], *SETTINGS, f"train.steps={len(lines)}", program=WORKER, output=tmp_path / "calm") as calm:
        assert calm.processes[0].wait(harness.TIMEOUT) == 0
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in lines] == [line[key] for line in harness.metrics(calm.output)]
