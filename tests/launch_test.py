"""Starting workers, and what happens when they die. Every process that is signalled here was started here."""

import contextlib
import os
import re
import signal
import time

import pytest

from tests import harness

ENDLESS = ["train.steps=1000000000", "optimizer.lr=0", "failure.heartbeat_timeout=3s", "failure.max_restarts=0"]


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path)


def worker(job, rank, port, *overrides, **variables):
    flags = [f"--rank={rank}", "--world-size=2", f"--coordinator=127.0.0.1:{port}"]
    return harness.started([harness.SLUICE, "worker", job, *flags, *overrides], **variables)


def wait_for_training(job):
    harness.wait_for_step(job.parent / "out", 3)


@contextlib.contextmanager
def running(job):
    """Yields `sluice run` and its three workers' ids, by rank, and checks that none outlives it."""
    with harness.started([harness.SLUICE, "run", job, "parallel.pipeline=3", *ENDLESS]) as supervisor:
        wait_for_training(job)
        children = harness.children(supervisor.pid)
        assert len(children) == 3
        yield supervisor, children
    harness.wait_until(lambda: not any(map(harness.alive, children)))


@pytest.mark.parametrize("first", [0, 1])
def test_workers_start_in_any_order(job, tmp_path, first):
    port = harness.free_port()
    # Proxies must not divert the ranks' own traffic.
    proxies = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], f"http://127.0.0.1:{port}")
    with worker(job, first, port, **proxies) as early:
        time.sleep(1.5)
        with worker(job, 1 - first, port, **proxies) as late:
            assert [harness.finish(early), harness.finish(late)] == [(0, "")] * 2
    harness.train(job, tmp_path / "alone")
    assert harness.weights(tmp_path / "out") == harness.weights(tmp_path / "alone")


def test_with_a_token_no_folder_is_shared_and_a_wrong_one_is_refused(job, tmp_path):
    port = harness.free_port()
    with worker(job, 0, port, SLUICE_TOKEN="right") as first:
        with worker(job, 1, port, SLUICE_TOKEN="wrong") as stranger:
            assert harness.finish(stranger) == (
                2,
                f"sluice: the coordinator at 127.0.0.1:{port} refused this rank's SLUICE_TOKEN\n",
            )
        with worker(job, 1, port, f"output={tmp_path}/elsewhere", SLUICE_TOKEN="right") as second:
            assert [harness.finish(first), harness.finish(second)] == [(0, "")] * 2
    assert not (tmp_path / "elsewhere").exists()


def test_ranks_that_disagree_are_all_told_why(job, tmp_path):
    port = harness.free_port()
    with worker(job, 0, port) as first, worker(job, 1, port, "optimizer.lr=0.5") as second:
        for code, error in map(harness.finish, (first, second)):
            assert code == 2
            assert "disagrees with rank 0 on optimizer.lr (0.5 against 3e-04)" in error
    assert list((tmp_path / "out").iterdir()) == []


def test_a_rank_that_never_comes_is_named(job):
    with worker(job, 0, 0, "failure.rendezvous_timeout=1s") as first:
        assert harness.finish(first) == (1, "sluice: rank 1 did not join within 1s\n")


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        (signal.SIGKILL, "died, last seen .*: killed by SIGKILL"),
        (signal.SIGSTOP, "is frozen or cut off, .*: no heartbeat for 3s"),
    ],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_ends_the_run_with_one_message(job, victim, fate, cause):
    with running(job) as (supervisor, pids):
        os.kill(pids[victim], fate)
        code, error = harness.finish(supervisor)
    assert code == 1
    assert re.fullmatch(rf"sluice: rank {victim} \(host \S+\) {cause}\n", error)


def test_separate_workers_all_name_the_killed_one(job):
    with harness.workers([harness.SLUICE, "worker", job, *ENDLESS], 3, harness.free_port()) as processes:
        wait_for_training(job)
        processes.pop(1).kill()
        for code, error in map(harness.finish, processes):
            assert code == 1
            assert re.fullmatch(r"sluice: rank 1 \(host \S+\) died, .*\n", error)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGALRM])
def test_no_worker_outlives_sluice_run(job, tmp_path, fate):
    with running(job) as (supervisor, _):
        supervisor.send_signal(fate)
        assert supervisor.wait(harness.TIMEOUT) == -fate
    # What the dead job left behind does not hinder the next.
    assert len(harness.train(job, tmp_path / "out", "parallel.pipeline=3")) == 10


def test_a_job_survives_a_second_job_and_being_suspended(job, tmp_path):
    with running(job) as (supervisor, pids):
        second = harness.sluice("run", job, "parallel.pipeline=2")
        assert (second.returncode, second.stderr) == (
            2,
            f"sluice: {tmp_path}/out: another job is running in this folder\n",
        )
        # As by Ctrl-Z.
        for pid in [supervisor.pid, *pids]:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(5)
        for pid in [supervisor.pid, *pids]:
            os.kill(pid, signal.SIGCONT)
        time.sleep(1)
        metrics = tmp_path / "out/metrics.jsonl"
        size = metrics.stat().st_size
        harness.wait_until(lambda: metrics.stat().st_size > size or supervisor.poll() is not None)
        assert supervisor.poll() is None
