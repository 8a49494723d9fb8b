"""A job on two hosts, which are network namespaces that this test makes, joined by two links."""

import contextlib
import json
import re

import pytest

from tests import harness
from tests.cluster.hosts import IP, enter, namespaces, run_in

LINKS = {"slow0": "10.201.1", "fast0": "10.201.2"}


@pytest.fixture
def hosts():
    with namespaces() as first, namespaces(first) as second:
        for link in LINKS:
            run_in(first, IP, "link", "add", link, "type", "veth", "peer", "name", link, "netns", second)
        for number, pid in enumerate((first, second), start=1):
            run_in(pid, "hostname", f"{LINKS['slow0']}.{number}")
            run_in(pid, IP, "link", "set", "lo", "up")
            for link, network in LINKS.items():
                run_in(pid, IP, "address", "add", f"{network}.{number}/24", "dev", link)
                run_in(pid, IP, "link", "set", link, "up")
        # A link takes up to a second to report that it runs, and until then UCX passes it over.
        harness.wait_until(lambda: all(run_in(pid, IP, "link").count("state UP") == 2 for pid in (first, second)))
        yield first, second


def received(pid):
    return {link["ifname"]: link["stats64"]["rx"]["bytes"] for link in json.loads(run_in(pid, IP, "-j", "-s", "link"))}


@pytest.mark.parametrize(
    ("interface", "told"),
    [
        # As under mpirun, nobody is told where rank 0 is.
        (None, {}),
        # As under srun, they are told a name that leads to the other link.
        ("fast0", {"MASTER_ADDR": f"{LINKS['slow0']}.1"}),
        ("fast0", {"MASTER_ADDR": f"{LINKS['slow0']}.1", "MASTER_PORT": 29500, "SLUICE_TOKEN": "secret"}),
    ],
)
def test_two_hosts_give_the_bits_of_one(hosts, tmp_path, interface, told):
    job = harness.write_job(tmp_path)
    mesh = ["parallel.data=2", "optimizer.shard=true"]
    harness.train(job, tmp_path / "one", "parallel.pipeline=2", *mesh)

    with contextlib.ExitStack() as stack:
        workers = []
        # Both the pipeline and the replicas cross between the hosts.
        for rank, pid in enumerate([*hosts, *reversed(hosts)]):
            command = [*enter(pid), harness.SLUICE, "worker", job, *mesh, f"network.interface={interface or 'null'}"]
            workers.append(stack.enter_context(harness.started(command, PMI_RANK=rank, PMI_SIZE=4, **told)))
        assert [harness.finish(each) for each in workers] == [(0, "")] * 4
    assert harness.weights(tmp_path / "out") == harness.weights(tmp_path / "one")

    # In each of 10 steps, half of the model's gradients and half of its values arrive on each host.
    traffic = received(hosts[1])
    assert sum(traffic[link] for link in LINKS) > 10 * len(harness.weights(tmp_path / "one"))
    if interface:
        assert traffic["slow0"] < (traffic["fast0"] / 20 if "MASTER_PORT" in told else 10_000)


def test_a_partition_is_named_on_both_sides(hosts, tmp_path):
    job = harness.write_job(tmp_path)
    endless = ["train.steps=1000000000", "optimizer.lr=0", "failure.heartbeat_timeout=2s", "failure.max_restarts=0"]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                harness.started([*enter(pid), harness.SLUICE, "worker", job, *endless], PMI_RANK=rank, PMI_SIZE=2)
            )
            for rank, pid in enumerate(hosts)
        ]
        harness.wait_until(lambda: harness.steps_logged(tmp_path / "out") > 2 or workers[0].poll() is not None)
        # Packets are then dropped, and neither side is told.
        for link in LINKS:
            run_in(hosts[1], IP, "address", "flush", "dev", link)
        for other, (code, error) in zip((1, 0), map(harness.finish, workers), strict=True):
            assert code == 1
            name = rf"rank {other} \(host {LINKS['slow0']}.{other + 1}\)"
            assert re.fullmatch(rf"sluice: {name} is frozen or cut off, last seen .*\n", error), error
