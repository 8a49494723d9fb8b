"""Jobs under real launchers, and under the variables of those that need a cluster."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys

import pytest
import yaml

from tests import harness

MESH = ["parallel.data=2"]
RANKS = 4
LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--no-python", f"--nproc-per-node={RANKS}"],
    "openmpi": ["../sluice_openmpi/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-n", RANKS],
    "mpich": ["../sluice_mpich/bin/mpiexec", "-n", RANKS],
}
# Starts tasks on this host with the variables of srun on two nodes.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE='2(x2)' SLURM_STEP_NODELIST='127.0.0.[1-2]'
for task in 0 1 2 3; do SLURM_PROCID=$task SLURM_NODEID=$((task / 2)) SLURM_LOCALID=$((task % 2)) "$@" & done
for pid in $(jobs -p); do wait "$pid" || exit; done
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return harness.write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def expected(job):
    harness.train(job, job.parent / "plain", *MESH)
    return harness.weights(job.parent / "plain")


def launch(*command, **variables):
    with harness.started(command, **variables) as process:
        code, error = harness.finish(process)
    assert code == 0, error


def endpoint():
    return ["--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_real_launcher(job, expected, tmp_path, name):
    options = endpoint() if name == "torchrun" else []
    launch(*LAUNCHERS[name], *options, harness.SLUICE, "worker", job, f"output={tmp_path}", *MESH, HOME=tmp_path)
    assert harness.weights(tmp_path) == expected


def test_two_torchrun_nodes_with_a_token_share_no_folder(job, expected, tmp_path):
    torchrun = [*LAUNCHERS["torchrun"][:-1], "--nproc-per-node=2", "--nnodes=2", *endpoint()]
    with contextlib.ExitStack() as stack:
        agents = []
        for node in range(2):
            command = [
                *torchrun,
                f"--node-rank={node}",
                harness.SLUICE,
                "worker",
                job,
                f"output={tmp_path}/{node}",
                *MESH,
            ]
            agents.append(stack.enter_context(harness.started(command, SLUICE_TOKEN="secret")))
        for code, error in map(harness.finish, agents):
            assert code == 0, error
    assert harness.weights(tmp_path / "0") == expected


@pytest.mark.parametrize("arguments", [["worker", "--local_rank=1"], ["--local-rank", 1, "worker"]])
def test_local_rank_may_come_before_or_after_the_command(job, tmp_path, arguments):
    assert harness.sluice(*arguments, job, f"output={tmp_path}").returncode == 0


def test_the_slurm_script(job, expected, tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    launch("examples/cluster/slurm.sh", harness.SLUICE, job, f"output={tmp_path}/out", *MESH, PATH=path)
    assert harness.weights(tmp_path / "out") == expected


def test_the_kubernetes_manifest(job, expected, tmp_path):
    service, manifest = yaml.safe_load_all(pathlib.Path("examples/cluster/kubernetes.yaml").read_text())
    pod = manifest["spec"]["template"]["spec"]
    container = pod["containers"][0]
    variables = {entry["name"]: entry.get("value", "secret") for entry in container["env"]}
    assert manifest["spec"]["completions"] == manifest["spec"]["parallelism"] == int(variables["WORLD_SIZE"])
    assert pod["subdomain"] == service["metadata"]["name"]
    assert variables["MASTER_ADDR"] == f"{manifest['metadata']['name']}-0.{pod['subdomain']}"
    [final] = [rule["onExitCodes"] for rule in manifest["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert final == {"containerName": container["name"], "operator": "In", "values": [2, 75]}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": harness.free_port()}
    with contextlib.ExitStack() as stack:
        pods = []
        for index in range(manifest["spec"]["completions"]):
            _, subcommand, config = container["command"]
            command = [
                harness.SLUICE,
                subcommand,
                job.parent / config,
                *container["args"],
                f"output={tmp_path}/{index}",
                *MESH,
            ]
            pods.append(stack.enter_context(harness.started(command, JOB_COMPLETION_INDEX=index, **variables)))
        assert [harness.finish(each) for each in pods] == [(0, "")] * len(pods)
    assert harness.weights(tmp_path / "0") == expected


def test_bench_comm_alone_and_under_a_launcher(tmp_path):
    options = ["bench", "comm", "--device=cpu", "--sizes=100,80KiB"]
    alone = harness.sluice(*options, "--ranks=3", cwd=tmp_path)
    assert (alone.returncode, alone.stderr) == (0, "")
    for operation in ("transfer", "broadcast", "all-reduce", "all-gather", "reduce-scatter", "all-to-all"):
        assert alone.stdout.count(f"\n{operation} ") == 2
    assert alone.stdout.endswith("All values were right.\n")
    command = [*LAUNCHERS["mpich"], harness.SLUICE, *options, "--operations=all-reduce", f"--folder={tmp_path}"]
    launched = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=harness.TIMEOUT, check=True
    )
    assert [line.split()[:3] for line in launched.stdout.splitlines()[1:-1]] == [
        ["all-reduce", "float32[24]", "4"],
        ["all-reduce", "float32[20480]", "4"],
    ]
    assert list(tmp_path.iterdir()) == []


def test_the_collectives_example(tmp_path):
    launcher, *options = LAUNCHERS["mpich"]
    command = [os.path.abspath(launcher), *map(str, options), os.path.abspath("examples/collectives")]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=harness.TIMEOUT)
    assert output == f"[5, 2] sums to {2 * sum(7 * row + column for row in range(5) for column in range(2))}\n"


def test_a_busy_port_is_named(job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        result = harness.sluice(
            "worker", job, f"output={tmp_path}", "--rank=0", "--world-size=2", f"--coordinator={address}"
        )
    assert result.returncode == 1
    assert f"cannot listen on {address}: the port is taken" in result.stderr


def test_a_duplicate_rank_is_named_to_all(job, tmp_path):
    command = [harness.SLUICE, "worker", job, f"output={tmp_path}", "failure.rendezvous_timeout=60s"]
    with harness.workers(command, 3, variables_of=lambda rank: {"RANK": min(rank, 1)}) as processes:
        for code, error in map(harness.finish, processes):
            assert code == 2
            assert "two workers claim rank 1: process " in error


def test_a_missing_rank_0_is_named(job, tmp_path):
    address = f"127.0.0.1:{harness.free_port()}"
    flags = ["--rank=1", "--world-size=2", f"--coordinator={address}"]
    result = harness.sluice("worker", job, f"output={tmp_path}", "failure.rendezvous_timeout=1s", *flags)
    assert result.returncode == 1
    assert f"rank 1 could not join rank 0 at {address} within 1s" in result.stderr
