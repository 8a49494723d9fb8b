"""Seeded faults of every kind in one run of four workers on three hosts. SLUICE_CHAOS_FAULTS and _SEED vary it."""

import collections
import os
import random
import shutil
import time

from tests import harness
from tests.cluster import hosts
from tests.cluster.workers import Workers, check_bits

FAULTS = int(os.environ.get("SLUICE_CHAOS_FAULTS", "11"))
SEED = int(os.environ.get("SLUICE_CHAOS_SEED", "1"))
SETTINGS = ["failure.min_ranks=2", "failure.max_restarts=1000000", "failure.rendezvous_timeout=15s"]
SETTINGS += ["checkpoint.every=25", "checkpoint.keep=1", "failure.action_timeout=5s"]


class Faults:
    """Each method whose name starts with `do_` injects a fault, and mends it."""

    def __init__(self, workers, machines):
        self.workers, self.machines, self.dice = workers, machines, random.Random(SEED)
        self.exits = 0

    def relaunch(self):
        """What a launcher does with a worker that has ended by itself."""
        for rank, process in self.workers.processes.items():
            if process.poll() is not None:
                self.exits += 1
                self.workers.start(rank)

    def await_generation(self, moment):
        """Waits until the next generation has been claimed, or has its rank 0."""
        folder = self.workers.output / "generations"
        before = set(folder.glob(f"*.{moment}"))
        self.workers.wait(lambda: set(folder.glob(f"*.{moment}")) - before)

    def replace(self, rank):
        self.workers.kill(rank)
        self.workers.start(rank)

    def do_kill(self, rank):
        self.replace(rank)

    def do_kill_during_a_snapshot(self, rank):
        memory = self.workers.hosts[rank].memory
        self.workers.wait(lambda: any(memory.glob("*/*.partial")))
        self.replace(rank)

    def do_kill_during_a_recovery(self, rank):
        self.replace(self.dice.randrange(4))
        self.await_generation(self.dice.choice(["claim", "address"]))
        time.sleep(self.dice.random() * 0.1)
        self.replace(rank)

    def do_lose_a_host(self, rank):
        host = self.workers.hosts[rank]
        ranks = [each for each in range(4) if self.workers.hosts[each] is host]
        self.workers.kill(*ranks)
        host.wipe()
        for each in ranks:
            self.workers.start(each)

    def do_freeze(self, rank):
        self.workers.freeze(rank)
        self.await_generation("claim")
        self.replace(rank)

    def do_freeze_and_wake(self, rank):
        self.workers.freeze(rank)
        self.workers.train(3, steps=2)
        self.workers.wake(rank)

    def do_partition(self, _):
        announced = self.workers.log().count("on 2 CPU ranks")
        claims = len(list(self.workers.output.glob("generations/*.claim")))
        hosts.partition(self.machines[:1], self.machines[1:])
        self.workers.train(2, steps=2)
        # Every coordinator that has trained had a claim of its own.
        claims = len(list(self.workers.output.glob("generations/*.claim"))) - claims
        assert 1 <= self.workers.log().count("on 2 CPU ranks") - announced <= claims

    def do_cut_a_link(self, _):
        first, second = self.dice.sample(self.machines, 2)
        hosts.partition([first], [second])
        time.sleep(self.dice.uniform(0.2, 1.8))

    def do_delay_a_link(self, rank):
        self.workers.hosts[rank].throttle()
        time.sleep(self.dice.uniform(0.1, 0.6))

    def do_fill_the_memory(self, rank):
        # A restart makes the snapshots want new room.
        self.workers.hosts[rank].fill_memory()
        self.replace(rank)
        self.workers.train(steps=2)

    def do_fill_the_disk(self, _):
        """The job ends with an error, and goes on when it is launched again."""
        filler = self.workers.output / "filler"
        self.machines[0].run("sh", "-c", f"cat /dev/zero >{filler} || true")
        self.workers.wait(lambda: all(each.poll() is not None for each in self.workers.processes.values()))
        assert "No space left on device" in self.workers.tails()
        filler.unlink()
        for rank in range(4):
            self.workers.start(rank)


def test_faults(tmp_path):
    job = harness.write_job(tmp_path)
    kinds = [name for name in vars(Faults) if name.startswith("do_")]
    tally = collections.Counter()
    with (
        hosts.cluster(3, disk=tmp_path / "disk") as machines,
        Workers(job, [machines[0], *machines], *SETTINGS, output=machines[0].see(tmp_path / "disk/out")) as workers,
    ):
        faults = Faults(workers, machines)
        workers.train()
        for number in range(FAULTS):
            # Each round has every kind once.
            if number % len(kinds) == 0:
                faults.dice.shuffle(kinds)
            kind, rank = kinds[number % len(kinds)], faults.dice.randrange(4)
            print(f"fault {number + 1} at step {workers.last_line()['step']}: {kind} {rank}", flush=True)
            time.sleep(faults.dice.random() * 0.03)
            getattr(faults, kind)(rank)
            for host in machines:
                host.heal()
            workers.train(meanwhile=faults.relaunch)
            tally[kind] += 1
        assert workers.stop() == [75] * 4, workers.tails()
        for host in machines:
            workers.wait(lambda host=host: not host.leftovers())
        log = workers.log()
        print(dict(tally), f"{faults.exits} workers ended by themselves, {log.count('No snapshot')} times no snapshot")
        shutil.copytree(workers.output, tmp_path / "out")
    check_bits(job, tmp_path / "out")
