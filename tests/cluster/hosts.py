"""Hosts that are namespaces made here, each with its own name and shared memory, on one bridge."""

import contextlib
import pathlib
import shutil
import subprocess

import pytest

from tests import harness

SPACES = ["--net", "--ipc", "--uts", "--mount"]
TOOLS = "/usr/sbin:/sbin:/usr/bin:/bin"
IP, TC = shutil.which("ip", path=TOOLS), shutil.which("tc", path=TOOLS)
NOBODY = "02:00:00:00:00:ff"


def enter(pid):
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", *SPACES, "--wd"]


@contextlib.contextmanager
def namespaces(inside=None):
    """Yields the id of a process that holds new namespaces, within the user namespace of the process `inside`."""
    command = [*enter(inside), "unshare", *SPACES] if inside else ["unshare", *SPACES, "--user", "--map-root-user"]
    script = "mount -t sysfs none /sys && mount -t tmpfs none /dev/shm && echo && read _"
    with subprocess.Popen([*command, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if IP is None or not holder.stdout.readline():
            pytest.skip("it needs iproute2, and a machine that allows new namespaces")
        yield holder.pid


def run_in(pid, *command):
    return subprocess.run([*enter(pid), *map(str, command)], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, pid, number):
        self.pid, self.address = pid, f"10.202.0.{number + 1}"
        self.memory = self.see("/dev/shm")

    def see(self, path):
        """Returns a path that leads from anywhere to this host's `path`."""
        return pathlib.Path(f"/proc/{self.pid}/root{path}")

    def run(self, *command):
        return run_in(self.pid, *command)

    def wipe(self):
        """What a reboot does to the shared memory."""
        self.run("find", "/dev/shm", "-mindepth", 1, "-ignore_readdir_race", "-delete")

    def drop(self, others):
        """Packets to `others` are lost, and neither side is told."""
        for other in others:
            self.run(IP, "neighbour", "replace", other.address, "lladdr", NOBODY, "dev", "eth0")

    def throttle(self):
        self.run(TC, "qdisc", "replace", "dev", "eth0", "root", "tbf", "rate", "2mbit", "burst", "16kb", "limit", "1mb")

    def fill_memory(self):
        """Leaves only the few pages that a worker needs in order to start."""
        self.run("mount", "-o", "remount,size=64m", "/dev/shm")
        self.run("sh", "-c", "cat /dev/zero >/dev/shm/filler; truncate --size=-32K /dev/shm/filler")

    def heal(self):
        script = f"{IP} neighbour flush dev eth0 nud all; {TC} qdisc del dev eth0 root; rm -f /dev/shm/filler"
        self.run("sh", "-c", script)

    def processes(self):
        """All but the one that holds the namespaces."""
        own, found = pathlib.Path(f"/proc/{self.pid}/ns/net").readlink(), []
        for link in pathlib.Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):
                found += [int(link.parts[2])] * (link.readlink() == own)
        return [pid for pid in found if pid != self.pid and harness.alive(pid)]

    def leftovers(self):
        segments = self.run("tail", "-n", "+2", "/proc/sysvipc/shm").splitlines()
        return [*self.memory.iterdir(), *segments, *self.processes()]


def partition(first, second):
    for side, other in ((first, second), (second, first)):
        for host in side:
            host.drop(other)


@contextlib.contextmanager
def cluster(count, disk=None):
    """`disk` is a folder at which the hosts share a small file system."""
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(namespaces())
        if disk:
            disk.mkdir()
            run_in(switch, "mount", "-t", "tmpfs", "-o", "size=256m", "none", disk)
        hosts = [Host(stack.enter_context(namespaces(switch)), number) for number in range(count)]
        run_in(switch, IP, "link", "add", "name", "bridge0", "up", "type", "bridge")
        for number, host in enumerate(hosts):
            port = ["name", f"port{number}", "up", "master", "bridge0"]
            run_in(switch, IP, "link", "add", *port, "type", "veth", "peer", "name", "eth0", "netns", host.pid)
            host.run("hostname", host.address)
            host.run(IP, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                host.run(IP, "link", "set", link, "up")
        # A link takes up to a second to report that it runs, and until then UCX passes it over.
        harness.wait_until(lambda: all("state UP" in host.run(IP, "link") for host in hosts))
        yield hosts
