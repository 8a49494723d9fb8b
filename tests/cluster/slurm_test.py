"""The example script under a real Slurm of one node, which runs in namespaces of this test's own."""

import json
import os
import pathlib
import shutil
import subprocess

import pytest

from tests import harness
from tests.cluster import hosts
from tests.cluster.workers import ENDLESS, QUICK, check_bits

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/linear
SlurmdParameters=config_overrides
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """Yields a function that runs a command on the node. Everything there ends with its process namespace."""
    daemons = [shutil.which(name, path=hosts.TOOLS) for name in ("slurmctld", "slurmd")]
    if os.getuid() != 0 or None in daemons or hosts.IP is None:
        pytest.skip("it needs root, iproute2, slurmctld and slurmd")
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm.conf").write_text(CONFIG.format(tmp_path / "slurm"))
    # With this and no cgroup file system in sight, Slurm leaves the machine's control groups alone.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    variables = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": hosts.TOOLS, "SLURM_WAIT": "0"}
    script = "hostname localhost && ip link set lo up && mount -t sysfs none /sys && mount -t tmpfs none /dev/shm"
    # Slurm resolves no name on a host that has only a loopback address.
    script += " && ip address add 10.202.1.1/32 dev lo && echo && slurmctld && slurmd && cat && true"
    # The shell ends with its input. While it waits for `cat`, it reaps the tasks that Slurm has left to it.
    command = ["unshare", *hosts.SPACES, "--pid", "--mount-proc", "--kill-child", "sh", "-c", script]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine does not allow new namespaces")
        enter = ["nsenter", f"--target={harness.children(holder.pid)[0]}", *hosts.SPACES, "--pid", "--wd"]
        yield lambda *words: subprocess.check_output([*enter, *map(str, words)], env=variables, text=True)


def test_a_batch_job_goes_on_without_a_killed_task_and_stops_on_a_signal(slurm, tmp_path):
    job, output = harness.write_job(tmp_path), tmp_path / "out"
    # The example asks for two nodes with GPUs.
    lines = pathlib.Path("examples/cluster/slurm.sh").read_text().splitlines()
    (tmp_path / "job.sh").write_text("".join(f"{line}\n" for line in lines if not line.startswith("#SBATCH")))
    harness.wait_until(lambda: "idle" in slurm("sinfo"))
    arguments = [harness.SLUICE, job, *ENDLESS, *QUICK, "failure.min_ranks=2"]
    number = slurm("sbatch", "--parsable", "-n", 3, "-o", tmp_path / "log", tmp_path / "job.sh", *arguments).strip()
    harness.wait_for_step(output, 10)
    ranks = [json.loads(line) for line in slurm(harness.SLUICE, "status", output, "--json").splitlines()]
    assert len(ranks) == 3
    slurm("sh", "-c", f"kill -KILL {ranks[0]['pid']}")
    harness.wait_until(lambda: "pipeline: 2" in (output / "config.yaml").read_text())
    harness.wait_for_step(output, harness.steps_logged(output) + 10)
    slurm("scancel", "--signal=TERM", number)
    harness.wait_until(lambda: not slurm("squeue", "--noheader"))
    assert "stopped by SIGTERM" in (tmp_path / "log").read_text()
    assert not slurm("ls", "/dev/shm")
    check_bits(job, output)
