"""Restarts and orderly stops. Every process that is signalled here was started here."""

import contextlib
import os
import pathlib
import re
import signal
import subprocess
import sys
import time

import pytest

from tests import harness

STEPS = 600
SETTINGS = [f"train.steps={STEPS}", "optimizer.lr_schedule=cosine", "data.shuffle=true"]
TWO = ["parallel.pipeline=2"]
ENDLESS = [*TWO, "train.steps=1000000000"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return harness.write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def expected(job):
    harness.train(job, job.parent / "whole", *SETTINGS)
    return results(job.parent / "whole")


def snapshot_folder(pid):
    return pathlib.Path(re.search(r"SNAPSHOT_FOLDER=([^\0]*)", pathlib.Path(f"/proc/{pid}/environ").read_text())[1])


def results(output):
    return harness.weights(output), [(line["step"], line["loss"]) for line in harness.metrics(output)]


def run(job, output, *settings, program=harness.SLUICE, **variables):
    return harness.started([program, "run", job, f"output={output}", *settings], **variables)


def check_stopped(outcome, output, reason):
    code, error = outcome
    step = harness.steps_logged(output)
    assert code == 75, error
    assert (
        f"sluice: stopped by {reason} after step {step}, which is saved in {output}/checkpoints/step-{step};" in error
    )
    assert f"step-{step}" in harness.checkpoints(output)
    assert not (output / "model").exists()


@pytest.mark.parametrize("size", [0, 1024])
def test_a_worker_starts_over_the_half_made_openmp_marker_of_a_killed_process(job, tmp_path, size):
    script = f'truncate -s {size} "/dev/shm/__KMP_REGISTERED_LIB_$$_{os.getuid()}" && exec "$@"'
    with harness.started(["sh", "-c", script, "sh", harness.SLUICE, "worker", job, f"output={tmp_path}"]) as worker:
        assert harness.finish(worker) == (0, "")


def test_a_killed_worker_leaves_no_file_in_shared_memory(job, tmp_path):
    with harness.started([harness.SLUICE, "worker", job, f"output={tmp_path}", "train.steps=1000000000"]) as worker:
        harness.wait_for_step(tmp_path, 1)
    assert not [name for name in os.listdir("/dev/shm") if f"_{worker.pid}_" in name]


def test_a_run_restarts_as_often_as_it_may_and_ends_with_the_same_bits(job, expected, tmp_path):
    settings = [*SETTINGS, *TWO, "checkpoint.every=7", "failure.max_restarts=2", "failure.heartbeat_timeout=2s"]
    with run(job, tmp_path, *settings) as supervisor:
        for victim, fate in [(0, signal.SIGKILL), (1, signal.SIGSTOP), (1, signal.SIGKILL)]:
            harness.wait_for_step(tmp_path, harness.steps_logged(tmp_path) + 20)
            pids = harness.children(supervisor.pid)
            os.kill(pids[victim], fate)
            harness.wait_until(lambda pids=pids: not any(map(harness.alive, pids)))
        code, error = harness.finish(supervisor)
    assert code == 1
    assert re.fullmatch(
        r"sluice: rank 0 .* killed by SIGKILL; restart 1 of 2\n"
        r"sluice: rank 1 .* is frozen .*; restart 2 of 2\n"
        r"sluice: rank 1 .* killed by SIGKILL\n",
        error,
    )
    harness.train(job, tmp_path, *settings)
    assert results(tmp_path) == expected


def test_by_default_a_run_goes_on_from_memory_and_leaves_nothing_there(job, expected, tmp_path):
    with run(job, tmp_path, *SETTINGS, *TWO, "checkpoint.every=0") as supervisor:
        for victim in (0, 1):
            harness.wait_for_step(tmp_path, 200 * (victim + 1))
            pids = harness.children(supervisor.pid)
            folder = snapshot_folder(pids[0])
            harness.wait_until(lambda folder=folder: any(folder.glob("*/*-2-?")))
            os.kill(pids[victim], signal.SIGKILL)
        code, error = harness.finish(supervisor)
    assert (code, re.findall(r"restart (\d) of 3", error)) == (0, ["1", "2"])
    assert results(tmp_path) == expected
    assert [os.path.exists(path) for path in (tmp_path / "earlier", folder)] == [False, False]


def test_the_count_of_restarts_starts_again_after_healthy_training(job, tmp_path):
    with run(job, tmp_path, *ENDLESS, "failure.max_restarts=1", "failure.snapshot_every=20") as supervisor:
        for seconds in (0, 12):
            harness.wait_for_step(tmp_path, harness.steps_logged(tmp_path) + 30)
            time.sleep(seconds)
            pids = harness.children(supervisor.pid)
            folder = snapshot_folder(pids[0])
            os.kill(pids[1], signal.SIGKILL)
            assert supervisor.stderr.readline().endswith("; restart 1 of 1\n")
        harness.wait_for_step(tmp_path, harness.steps_logged(tmp_path) + 30)
        assert "Generation 3, after 2 failures:" in harness.sluice("status", tmp_path).stdout
    # `sluice run` has been killed, so it is the keeper that removes this.
    harness.wait_until(lambda: not os.path.exists(folder))


def test_status_names_a_rank_that_is_persistently_slow(job, tmp_path):
    settings = ["parallel.pipeline=1", "parallel.data=2", "schedule.microbatches=1"]
    with registered(job, tmp_path / "out", "lopsided", *settings):
        harness.wait_for_step(tmp_path / "out", 11)
        harness.wait_until(lambda: "is slow" in harness.sluice("status", tmp_path / "out").stdout)
        assert re.findall(r"Rank (\d) is slow", harness.sluice("status", tmp_path / "out").stdout) == ["1"]


def test_the_doctor_passes_and_can_fail():
    result = harness.sluice("doctor", "--device=cpu", "--ranks=3")
    assert (result.returncode, re.findall(r"^passed  (\w+)", result.stdout, re.MULTILINE)) == (
        0,
        ["kernels", "links", "gradients", "recovery"],
    )
    assert re.findall(r"transfer (\d-\d)", result.stdout) == ["0-1", "0-2", "1-2"]
    result = harness.sluice("doctor", "--device=cpu", env=os.environ | {"UCX_TLS": "none-such"})
    assert (result.returncode, "FAILED  links" in result.stdout, "UCX_TLS=none-such" in result.stdout) == (
        1,
        True,
        True,
    )


def test_a_lone_rank_that_freezes_is_noticed(job, tmp_path):
    with run(
        job, tmp_path, "train.steps=1000000000", "failure.heartbeat_timeout=1s", "failure.max_restarts=0"
    ) as supervisor:
        harness.wait_for_step(tmp_path, 1)
        os.kill(harness.children(supervisor.pid)[0], signal.SIGSTOP)
        assert harness.finish(supervisor) == (1, "sluice: rank 0 is frozen: it was stopped by a signal\n")


def registered(job, output, name, *settings):
    settings = [f"model.name={name}", f"model.path={output}.flag", *ENDLESS, *settings]
    return run(job, output, *settings, program=harness.REGISTERED)


def test_an_error_that_would_repeat_is_not_retried(job, tmp_path):
    with registered(job, tmp_path / "out", "throwing", "failure.max_restarts=3") as supervisor:
        code, error = harness.finish(supervisor)
    assert (code, error.count("\n"), "layer between" in error) == (1, 1, True)


def test_a_fault_of_the_gpu_restarts_the_job_and_a_fault_of_the_program_does_not(job, tmp_path):
    ecc_error, failed_assertion = "214", "710"
    out, fault = tmp_path / "out", tmp_path / "out.flag"
    with registered(job, out, "faulty", "failure.snapshot_every=1") as supervisor:
        harness.wait_for_step(out, 10)
        fault.write_text(ecc_error)
        assert re.fullmatch(r"sluice: rank \d .* failed .*CUDA error; restart 1 of 3\n", supervisor.stderr.readline())
        harness.wait_for_step(out, harness.steps_logged(out) + 10)
        fault.write_text(failed_assertion)
        code, error = harness.finish(supervisor)
    assert (code, error.endswith("CUDA error\n")) == (1, True), error


def test_a_slow_rank_lives_and_a_stuck_one_is_restarted(job, tmp_path):
    out, gate = tmp_path / "out", tmp_path / "out.flag"
    timeouts = ["failure.heartbeat_timeout=1s", "failure.action_timeout=5s", "failure.max_restarts=1"]
    with registered(job, out, "gated", *timeouts, "checkpoint.every=5") as supervisor:
        harness.wait_for_step(out, 10)
        pids = harness.children(supervisor.pid)
        gate.touch()
        time.sleep(3)
        gate.unlink()
        harness.wait_for_step(out, harness.steps_logged(out) + 10)
        assert harness.children(supervisor.pid) == pids
        gate.touch()
        assert re.fullmatch(r"sluice: rank 1 .* is stuck .* forward .*; restart 1 of 1\n", supervisor.stderr.readline())
        gate.unlink()
        harness.wait_for_step(out, harness.steps_logged(out) + 10)


def test_a_run_of_bad_gradients_ends_the_job_and_keeps_the_good_checkpoint(job, tmp_path):
    out = tmp_path / "out"
    with registered(
        job, out, "poisoned", "checkpoint.every=1", "checkpoint.keep=1", "failure.max_restarts=3"
    ) as process:
        harness.wait_for_step(out, 5)
        (tmp_path / "out.flag").touch()
        code, error = harness.finish(process)
    assert (code, error.count("\n"), "not finite for 10 steps in a row" in error) == (1, 1, True)
    good = max(line["step"] for line in harness.metrics(out) if not line.get("skipped"))
    # The last was never followed by a good step, so the one before it stays too.
    assert set(harness.checkpoints(out)) == {f"step-{good - 1}", f"step-{good}"}


def test_every_way_of_stopping_saves_and_loses_nothing(job, expected, tmp_path):
    def by_terminal(supervisor):
        for pid in [supervisor.pid, *harness.children(supervisor.pid)]:
            os.kill(pid, signal.SIGINT)

    def by_command(_):
        assert harness.sluice("stop", tmp_path).returncode == 0

    for reason, stop in [
        ("SIGTERM", lambda supervisor: supervisor.terminate()),
        ("SIGTERM", lambda supervisor: os.kill(harness.children(supervisor.pid)[1], signal.SIGTERM)),
        ("Ctrl-C", by_terminal),
        ("sluice stop", by_command),
    ]:
        before = harness.steps_logged(tmp_path)
        with run(job, tmp_path, *SETTINGS, *TWO, "failure.max_restarts=1") as supervisor:
            harness.wait_for_step(tmp_path, before + 1)
            stop(supervisor)
            check_stopped(harness.finish(supervisor), tmp_path, reason)
    harness.train(job, tmp_path, *SETTINGS)
    assert results(tmp_path) == expected


def test_a_job_that_was_asked_to_stop_is_not_restarted(job, tmp_path):
    out = tmp_path / "out"
    with registered(job, out, "gated", "failure.max_restarts=3") as supervisor:
        harness.wait_for_step(out, 1)
        (tmp_path / "out.flag").touch()
        with harness.started([harness.SLUICE, "stop", out], stdout=subprocess.PIPE) as stopper:
            stopper.stdout.readline()
            os.kill(harness.children(supervisor.pid)[1], signal.SIGKILL)
            code, error = harness.finish(supervisor)
    assert (code, error.count("\n"), error.endswith("killed by SIGKILL\n")) == (1, 1, True)


def test_a_job_that_diverges_at_its_end_exports_nothing(job, tmp_path):
    result = harness.sluice("run", job, f"output={tmp_path}", *TWO, "optimizer.lr=1e39", "train.steps=3")
    assert (result.returncode, "is no longer finite" in result.stderr, (tmp_path / "model").exists()) == (
        1,
        True,
        False,
    )


def test_separate_workers_all_stop_when_one_is_told(job, tmp_path):
    with harness.workers([harness.SLUICE, "worker", job, f"output={tmp_path}", *ENDLESS], 2) as workers:
        harness.wait_for_step(tmp_path, 1)
        workers[1].send_signal(signal.SIGINT)
        for outcome in list(map(harness.finish, workers)):
            check_stopped(outcome, tmp_path, "Ctrl-C")


def test_a_worker_that_waits_for_the_others_stops_at_once(job, tmp_path):
    command = [harness.SLUICE, "worker", job, f"output={tmp_path}", "--rank=0", "--world-size=2"]
    with harness.started([*command, "--coordinator=127.0.0.1:0"]) as worker:
        harness.wait_until((tmp_path / "job.json").exists)
        worker.terminate()
        assert harness.finish(worker) == (75, "sluice: stopped by SIGTERM before the job had begun\n")


def test_a_second_interrupt_does_not_wait_for_the_step(job, tmp_path):
    with registered(job, tmp_path / "out", "gated") as supervisor:
        harness.wait_for_step(tmp_path / "out", 1)
        pids = harness.children(supervisor.pid)
        (tmp_path / "out.flag").touch()
        supervisor.send_signal(signal.SIGINT)
        while "Ctrl-C again" not in supervisor.stderr.readline():
            assert supervisor.poll() is None
        supervisor.send_signal(signal.SIGINT)
        assert supervisor.wait(harness.TIMEOUT) == 1
        assert "interrupted" in supervisor.stderr.read()
    assert not any(map(harness.alive, pids))


@pytest.mark.parametrize("slurm", [False, True])
def test_the_time_limit_stops_and_saves(job, tmp_path, slurm):
    variables = {"SLURM_JOB_END_TIME": int(time.time()) + 10} if slurm else {}
    with run(job, tmp_path, *ENDLESS, *["train.time_limit=10s"] * (not slurm), **variables) as supervisor:
        check_stopped(harness.finish(supervisor), tmp_path, "the time limit")


def test_workers_that_torchrun_restarts_resume_by_themselves(job, expected, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]
    worker = [harness.SLUICE, "worker", job, f"output={tmp_path}", *SETTINGS, "checkpoint.every=7"]
    with harness.started([*torchrun, *worker]) as agent:
        harness.wait_for_step(tmp_path, 30)
        os.kill(harness.children(agent.pid)[0], signal.SIGKILL)
        code, error = harness.finish(agent)
    assert (code, "SIGKILL" in error or "died" in error) == (0, True), error
    assert results(tmp_path) == expected
    assert not (tmp_path / "earlier").exists()


def test_a_straggler_is_refused_and_the_new_attempt_goes_on(job, tmp_path):
    def task(rank, restarts):
        slurm = {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.1"}
        command = [harness.SLUICE, "worker", job, f"output={tmp_path}"]
        return stack.enter_context(harness.started(command, **slurm, SLURM_RESTART_COUNT=restarts))

    with contextlib.ExitStack() as stack:
        first = task(0, restarts=1)
        code, error = harness.finish(task(1, restarts=0))
        assert (code, "is left over from an earlier attempt" in error) == (1, True)
        assert list(map(harness.finish, [task(1, restarts=1), first])) == [(0, "")] * 2
