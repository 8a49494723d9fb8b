"""Kills and freezes the ranks of a job at seeded random moments. SLUICE_CHAOS_FAULTS and SLUICE_CHAOS_SEED vary it."""

import collections
import contextlib
import os
import pathlib
import random
import signal
import time

from tests import harness

FAULTS = int(os.environ.get("SLUICE_CHAOS_FAULTS", "10"))
SEED = int(os.environ.get("SLUICE_CHAOS_SEED", "1"))
RANKS = 4
SETTINGS = ["parallel.pipeline=2", "parallel.data=2", "optimizer.shard=true", "data.shuffle=true"]
# Far more than it can take between the faults.
SETTINGS += [f"train.steps={200 + 20 * FAULTS}", "optimizer.lr_schedule=cosine"]
RECOVERY = ["checkpoint.every=3", "checkpoint.keep=1", "failure.heartbeat_timeout=2s", "failure.max_restarts=100000"]


def shared_memory(pids):
    """What these processes have made and not removed."""
    segments = [line.split() for line in pathlib.Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    patterns = ["*ucx*", *(f"*_{pid}_*" for pid in pids)]
    files = [path for pattern in patterns for path in pathlib.Path("/dev/shm").glob(pattern)]
    return [row for row in segments if int(row[4]) in pids] + files


def stamp(path):
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_ino, path.stat().st_mtime_ns
    return None


def test_chaos(tmp_path):
    job = harness.write_job(tmp_path)
    out = tmp_path / "out"
    harness.train(job, tmp_path / "calm", *SETTINGS)
    dice = random.Random(SEED)
    started, tally = set(), collections.Counter()
    before = shared_memory(started)

    def wait(condition):
        deadline = time.monotonic() + harness.TIMEOUT
        while not condition():
            assert supervisor.poll() is None, supervisor.stderr.read()
            assert time.monotonic() < deadline, "it hangs"
            time.sleep(0.001)

    def await_moment(moment):
        joined, logged = stamp(out / "job.json"), harness.steps_logged(out)
        if moment == "rendezvous":
            wait(lambda: stamp(out / "job.json") not in (joined, None) or harness.steps_logged(out) > logged)
        elif moment != "start":
            wait(lambda: harness.steps_logged(out) > logged)
        if moment == "saving":
            wait(lambda: any(".partial" in name for name in harness.checkpoints(out)))
        pause = dice.random() * {"start": 1.5, "rendezvous": 0.03, "saving": 0.003, "training": 0.1}[moment]
        end = time.monotonic() + pause
        # On a fast machine the whole pause would use up the job's steps before its last fault.
        wait(lambda: time.monotonic() >= end or harness.steps_logged(out) >= logged + 15)

    with harness.started([harness.SLUICE, "run", job, *SETTINGS, *RECOVERY]) as supervisor:
        for _ in range(FAULTS):
            wait(lambda: len(set(harness.children(supervisor.pid)) - started) == RANKS)
            pids = harness.children(supervisor.pid)
            started.update(pids)
            moment = dice.choice(["start", "rendezvous", "saving", "training"])
            fate = dice.choice([signal.SIGKILL, signal.SIGSTOP])
            victim = dice.randrange(RANKS)
            await_moment(moment)
            os.kill(pids[victim], fate)
            assert supervisor.stderr.readline().startswith(f"sluice: rank {victim} ")
            tally[moment, fate.name] += 1
        wait(lambda: len(set(harness.children(supervisor.pid)) - started) == RANKS)
        started.update(harness.children(supervisor.pid))
        assert harness.finish(supervisor) == (0, "")

    print(dict(tally))
    assert not any(map(harness.alive, started))
    assert set(map(str, shared_memory(started))) <= set(map(str, before))
    assert harness.checkpoints(out) == [f"step-{200 + 20 * FAULTS}"]
    assert harness.weights(out) == harness.weights(tmp_path / "calm")
    assert [line["loss"] for line in harness.metrics(out)] == [
        line["loss"] for line in harness.metrics(tmp_path / "calm")
    ]
