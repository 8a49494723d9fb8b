"""Workers that outlive a lost rank, with a replacement or on fewer ranks. All processes here were started here."""

import contextlib
import json
import os
import re
import signal
import sys
import time

import pytest

from tests import harness
from tests.cluster import hosts
from tests.cluster.workers import ENDLESS, Workers, check_bits

ELASTIC = "failure.min_ranks=2"


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path)


def check_nothing_is_left(machines):
    for host in machines:
        harness.wait_until(lambda host=host: not host.leftovers())


def test_any_rank_is_replaced_at_the_cost_of_at_most_one_step(job):
    with hosts.cluster(1) as machines, Workers(job, machines * 3, "failure.max_restarts=9") as workers:
        workers.train()
        pids = {rank: process.pid for rank, process in workers.processes.items()}
        for victim in (2, 0, 1):
            workers.kill(victim)
            time.sleep(0.2)
            logged = workers.last_line()["step"]
            workers.start(victim)
            assert workers.train() >= logged - 1
            pids[victim] = workers.processes[victim].pid
        status = [json.loads(line) for line in workers.status("--json").splitlines()]
        assert [(each["pid"], each["generation"], each["failures"]) for each in status] == [
            (pids[rank], 4, 3) for rank in range(3)
        ]
        assert re.search(
            r"Generation 4, after 3 failures:\n  rank 2 .* died.*\n  rank 0 .*\n  rank 1", workers.status()
        )
        assert workers.stop() == [75] * 3
        check_nothing_is_left(machines)
    check_bits(job, workers.output)


def test_four_ranks_go_to_three_to_two_and_back_to_four(job):
    layout = ["parallel.pipeline=4", "parallel.split=[2,3,3,2]"]
    with hosts.cluster(1) as machines, Workers(job, machines * 4, ELASTIC, *layout) as workers:
        workers.train(4)
        for victim, left in [(0, 3), (2, 2)]:
            workers.kill(victim)
            workers.train(left)
        workers.start(2, "optimizer.lr=0.5")
        assert workers.processes[2].wait(harness.TIMEOUT) == 2
        assert "another job is running in this folder, with other settings" in workers.log(2)
        workers.start(0)
        workers.start(2)
        workers.train(4)
        assert "after 2 failures" in workers.status()
        assert workers.stop() == [75] * 4
        check_nothing_is_left(machines)
    check_bits(job, workers.output)


def test_only_the_pipeline_shrinks_and_the_threads_stay(job):
    settings = ["parallel.data=2", "optimizer.shard=true"]
    with hosts.cluster(1) as machines, Workers(job, machines * 4, ELASTIC, *settings) as workers:
        workers.train(4)
        workers.kill(1)
        workers.train(2)
        assert workers.stop() == [75, -signal.SIGKILL, 75, 75]
    check_bits(job, workers.output, *settings)

    # One rank would take every core.
    elastic = ["failure.min_ranks=1", "train.threads=null"]
    with hosts.cluster(1) as machines, Workers(job, machines * 2, *elastic, output=job.parent / "threads") as workers:
        workers.train(2)
        threads = re.search(r"threads: \d+", (workers.output / "config.yaml").read_text())[0]
        workers.kill(1)
        workers.train(1)
        assert threads in (workers.output / "config.yaml").read_text()
        workers.stop()


def test_without_a_replacement_the_job_ends_and_its_snapshots_wait_a_while(job):
    with hosts.cluster(1) as machines:
        with Workers(job, machines * 2, "failure.rendezvous_timeout=5s") as workers:
            workers.train()
            workers.kill(1)
            assert workers.processes[0].wait(harness.TIMEOUT) == 1
            assert re.search(r"rank 1 .* died.*; the job needs 2 workers to go on, and has had only 1", workers.log(0))
        step = workers.last_line()["step"]
        with Workers(job, machines * 2, "failure.rendezvous_timeout=5s") as workers:
            assert workers.train() >= step - 1
        check_nothing_is_left(machines)


def test_a_stop_in_the_middle_of_a_restart_saves_the_snapshot(job):
    with hosts.cluster(1) as machines, Workers(job, machines * 2, "failure.max_restarts=1") as workers:
        workers.train()
        workers.kill(1)
        workers.wait(lambda: any(workers.output.glob("generations/*.claim")))
        workers.processes[0].terminate()
        time.sleep(0.3)
        workers.start(1)
        assert [each.wait(harness.TIMEOUT) for each in workers.processes.values()] == [75, 75]
        assert harness.checkpoints(workers.output) == [f"step-{workers.last_line()['step']}"]


def test_a_spare_comes_from_a_host_that_keeps_a_rank_and_stops_alone(job):
    with hosts.cluster(3) as machines:
        first, second, third = machines
        with Workers(job, [first, first, second, third], ELASTIC, "parallel.data=2") as workers:
            workers.train(4)
            workers.kill(2)
            second.wipe()
            assert workers.train(2) > 0
            assert "No snapshot" not in workers.log()
            seated = {json.loads(line)["pid"] for line in workers.status("--json").splitlines()}
            [spare] = [rank for rank in (0, 1) if workers.processes[rank].pid not in seated]
            workers.processes[spare].terminate()
            assert workers.processes[spare].wait(harness.TIMEOUT) == 75
            assert "stopped by SIGTERM while it was a spare worker" in workers.log(spare)
            workers.train(2)
            assert workers.stop() == [75, 75, -signal.SIGKILL, 75]


def test_a_worker_that_never_gets_ready_is_left_out(job):
    stuck = job.parent / "stuck"
    settings = ["failure.min_ranks=1", "model.name=unready", f"model.path={stuck}", "failure.rendezvous_timeout=4s"]
    program = (harness.REGISTERED, "worker")
    with hosts.cluster(1) as machines, Workers(job, machines * 2, *settings, program=program) as workers:
        workers.train(2)
        stuck.write_text("1")
        workers.kill(1)
        workers.wait(lambda: any(workers.output.glob("generations/*.claim")))
        workers.start(1)
        workers.train(1)
        stuck.unlink()
        workers.train(2)


def test_a_second_run_in_a_folder_recovers_in_spite_of_the_first_ones_generations(job):
    with hosts.cluster(1) as machines:
        for _ in range(2):
            with Workers(job, machines * 2) as workers:
                workers.train()
                workers.kill(0)
                workers.start(0)
                workers.train()
                assert workers.stop() == [75] * 2
    check_bits(job, workers.output)


def test_a_job_with_other_settings_does_not_take_the_snapshots(job):
    with hosts.cluster(1) as machines:
        with Workers(job, machines) as workers:
            workers.train()
        with Workers(job, machines, "optimizer.lr=0.5") as workers:
            workers.wait(lambda: "Moved the results of an earlier run" in workers.log())
            workers.train()
            workers.stop()
        assert "Resuming" not in workers.log()
        check_nothing_is_left(machines)


def test_a_lost_host_is_survived_and_both_holders_of_a_part_cost_the_checkpoint(job):
    with hosts.cluster(3) as machines:
        first, second, third = machines
        with Workers(job, [first, first, second, third], "failure.min_ranks=1", "checkpoint.every=50") as workers:
            workers.train(4, steps=60)
            workers.kill(0, 1)
            first.wipe()
            time.sleep(0.2)
            logged = workers.last_line()["step"]
            assert workers.train(2) >= logged - 2
            assert "No snapshot" not in workers.log()
            workers.start(0)
            workers.start(1)
            workers.train(4)
            # The second host's copy is on the third. The newest snapshot may lack other parts too.
            workers.kill(2, 3)
            second.wipe()
            third.wipe()
            workers.train(2)
            assert re.search(
                r"goes back to its checkpoint: that of step \d+ has lost the part of ranks? .*2.*\n(.*\n)*"
                r"Resuming after step \d*[05]0 from .*/checkpoints/",
                workers.log(0),
            )
            workers.stop()
        check_nothing_is_left(machines)
    check_bits(job, workers.output)


def test_a_damaged_share_is_passed_over(job):
    with hosts.cluster(1) as machines, Workers(job, machines * 2, "failure.max_restarts=1") as workers:
        workers.train()
        workers.kill(1)
        time.sleep(0.5)
        for share in machines[0].memory.glob("*/*-2-1"):
            with share.open("r+b") as file:
                file.write(b"damage")
        workers.start(1)
        workers.wait(lambda: "goes back to its start" in workers.log(0))
        workers.train()
        workers.stop()
    check_bits(job, workers.output)


def test_after_a_partition_one_half_goes_on_and_the_other_comes_back(job):
    with hosts.cluster(2) as machines, Workers(job, sorted(machines * 2, key=machines.index), ELASTIC) as workers:
        workers.train(4)
        hosts.partition(machines[:1], machines[1:])
        workers.train(2)
        time.sleep(4)
        assert workers.log().count("on 2 CPU ranks") == 1
        for host in machines:
            host.heal()
        workers.train(4)
        assert workers.stop() == [75] * 4
        check_nothing_is_left(machines)
    check_bits(job, workers.output)


def test_a_frozen_rank_0_that_wakes_writes_nothing_and_comes_back(job):
    with hosts.cluster(1) as machines, Workers(job, machines * 3, ELASTIC) as workers:
        workers.train(3)
        workers.freeze(0)
        workers.train(2)
        workers.wake(0)
        workers.train(3)
        assert "after 1 failure:\n  rank 0 " in workers.status()
        assert workers.stop() == [75] * 3
    check_bits(job, workers.output)


def test_ranks_on_which_the_model_does_not_fit_wait_for_more(job):
    plan = ["plan", job, "--json", "parallel.pipeline=1", "schedule.memory_limit=100GiB"]
    (job.parent / "gpt/config.json").write_text(json.dumps(harness.MODEL | {"n_embd": 768, "n_layer": 2}))
    [alone] = json.loads(harness.sluice(*plan).stdout)["peak_memory_bytes"]
    settings = ["failure.min_ranks=1", f"schedule.memory_limit={alone - (60 << 20)}", "failure.heartbeat_timeout=5s"]
    with hosts.cluster(1) as machines, Workers(job, machines * 2, *settings) as workers:
        step = workers.train(2, steps=2)
        workers.kill(1)
        workers.wait(lambda: "; waiting for more than 1 rank\n" in workers.log(0))
        workers.start(1)
        assert workers.train(2, steps=1) > step
        assert workers.stop() == [75] * 2


def test_a_worker_that_comes_back_while_the_job_stands_still_is_taken_in(job):
    with Workers(job, [None] * 3, "failure.min_ranks=2") as workers:
        workers.train()
        workers.kill(2)
        workers.train(2)
        for rank in range(2):
            workers.freeze(rank)
        workers.start(2)
        # Long enough for it to take the job for dead.
        time.sleep(3)
        for rank in range(2):
            workers.wake(rank)
        workers.train(3)
        assert workers.stop() == [75] * 3


def test_a_host_without_room_does_without_snapshots_until_it_has_some(job):
    with hosts.cluster(1) as machines:
        machines[0].run("mount", "-o", "remount,size=256k", "/dev/shm")
        with Workers(job, machines) as workers:
            workers.train(steps=200)
            assert not list(machines[0].memory.glob("*/*-*"))
            machines[0].run("mount", "-o", "remount,size=64m", "/dev/shm")
            workers.wait(lambda: "there is room for snapshots again" in workers.log())
            workers.kill(0)
            step = workers.last_line()["step"]
            workers.start(0)
            assert workers.train() >= step - 1
            assert workers.stop() == [75]
    assert workers.log().count("the job keeps no snapshots in memory until there is room: they need ") == 1
    assert "from a snapshot in memory" in workers.log()


def test_a_full_shared_memory_is_named(job):
    with hosts.cluster(1) as machines:
        machines[0].run("sh", "-c", "mount -o remount,size=4k /dev/shm && echo >/dev/shm/filler")
        with Workers(job, machines) as workers:
            assert workers.processes[0].wait(harness.TIMEOUT) == 1
    assert workers.log() == "sluice: /dev/shm is full, so OpenMP cannot start\n"


@pytest.mark.parametrize("shares_store", [True, False])
def test_torchruns_elastic_mode_loses_a_worker_and_a_host(job, monkeypatch, shares_store):
    """While the agents share their store with the workers, torchrun itself hangs on a host that joins late."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", str(int(not shares_store)))

    def start(host):
        command = [*hosts.enter(host.pid), sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2:3"]
        command += ["--max-restarts=9", "--rdzv-backend=c10d", f"--rdzv-endpoint={machines[0].address}:29400"]
        timeouts = "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=3"
        command += ["--rdzv-id=job", f"--rdzv-conf={timeouts}", f"--local-addr={host.address}"]
        command += [harness.SLUICE, "worker", job, *ENDLESS, *settings]
        return harness.started(["sh", "-c", f'exec "$@" >>{job.parent}/{host.address}.log 2>&1', "sh", *command])

    def train(ranks):
        step = harness.steps_logged(output)
        harness.wait_for_step(output, step + 5)
        harness.wait_until(lambda: f"pipeline: {ranks}" in (output / "config.yaml").read_text())
        harness.wait_for_step(output, harness.steps_logged(output) + 5)

    output = job.parent / "out"
    settings = [ELASTIC, "checkpoint.every=0", "failure.snapshot_every=1", "failure.heartbeat_timeout=3s"]
    with hosts.cluster(3) as machines, start(machines[0]) as first, start(machines[1]) as second:
        with start(machines[2]) as third:
            train(3)
            # Only this agent counts a restart.
            os.kill(harness.children(second.pid)[0], signal.SIGKILL)
            train(3)
            for pid in [third.pid, *harness.children(third.pid)]:
                os.kill(pid, signal.SIGKILL)
        machines[2].wipe()
        train(2)
        with contextlib.nullcontext(first) if shares_store else start(machines[2]) as third:
            train(2 if shares_store else 3)
            # The signal makes an agent stop its worker, and end.
            for agent in (first, second, third):
                agent.terminate()
            for agent in (first, second, third):
                agent.wait(harness.TIMEOUT)
    assert not (output / "earlier").exists()
    check_bits(job, output)
