"""`sluice verify` and `sluice status`."""

import json
import re

import pytest

from tests import harness


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["parallel.pipeline=2", "schedule.kind=zbv", "schedule.recompute=true"],
        ["parallel.data=3", "train.batch_size=2", "optimizer.shard=true"],
        ["parallel.pipeline=2", "parallel.tensor=2"],
    ],
    ids=str,
)
def test_verify_passes_and_writes_nothing(job, settings):
    result = harness.sluice("verify", job, *settings)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert "52 of 52 gradients match" in result.stdout
    assert ("Any dropout is off" in result.stdout) == ("parallel.tensor=2" in settings)
    assert not (job.parent / "out").exists()


def test_verify_runs_under_a_launcher(job):
    with harness.workers([harness.SLUICE, "verify", job], 2) as ranks:
        assert [harness.finish(rank) for rank in ranks] == [(0, "")] * 2


def test_verify_catches_a_planted_gradient(job):
    command = ["verify", job, "model.name=planted", "parallel.pipeline=2"]
    result = harness.sluice(*command, program=harness.REGISTERED)
    assert (result.returncode, result.stderr) == (1, "sluice: the gradient of table does not match plain autograd's\n")
    assert re.search(r"^table .* MISMATCH$", result.stdout, re.MULTILINE)
    assert harness.sluice(*command, "--tolerance=0.02", program=harness.REGISTERED).returncode == 0


def status(*arguments, **options):
    return [json.loads(line) for line in harness.sluice("status", "--json", *arguments, **options).stdout.splitlines()]


def test_status_shows_where_a_training_job_stands(job, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    settings = ["model.name=gated", f"model.path={gate}", "parallel.pipeline=2", "schedule.kind=gpipe"]
    with harness.started([harness.REGISTERED, "run", job, *settings]) as process:
        # The first stage has sent all five microbatches, and the second is held up in the first of them.
        harness.wait_until(lambda: [rank["outstanding"] for rank in status(job)] == [5, 1])
        first, second = status(tmp_path / "out")
        assert (first["step"], first["state"]) == (1, "waiting")
        assert (second["step"], second["action"]) == (1, "forward of microbatch 0 on stage 1")
        table = harness.sluice("status", cwd=tmp_path / "out").stdout
        assert re.search(r"^ +1 .* 1 +1 +\d+s  forward of microbatch 0 on stage 1$", table, re.MULTILINE)

        found = json.loads((tmp_path / "out/job.json").read_text())
        assert len(status("--coordinator", found["address"], env={"SLUICE_TOKEN": found["token"]})) == 2
        result = harness.sluice("status", "--coordinator", found["address"], env={"SLUICE_TOKEN": "wrong"})
        assert (result.returncode, "refused the token" in result.stderr) == (2, True)
        gate.unlink()
        assert harness.finish(process) == (0, "")
    result = harness.sluice("status", job)
    assert (result.returncode, "no job is running" in result.stderr) == (1, True)


def test_status_shows_who_has_not_joined(job):
    with harness.started([harness.SLUICE, "worker", job, "--rank=0", "--world-size=2", "--coordinator=127.0.0.1:0"]):
        harness.wait_until(lambda: [rank["state"] for rank in status(job)] == ["idle", "absent"])
    result = harness.sluice("status", job)
    assert (result.returncode, "no job answers" in result.stderr) == (1, True)
