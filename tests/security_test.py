"""Who can reach a job. Only jobs that were started here are called."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys

import grpc
import pytest

from tests import client, harness

Code = grpc.StatusCode
NO_PROXY = [("grpc.enable_http_proxy", 0)]
TWO = ["parallel.pipeline=2"]
ENDLESS = ["train.steps=1000000000", "optimizer.lr=0"]
REFLECTION = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path)


def methods_in(file):
    """From the schema itself, so that a new call cannot be left out."""
    package = service = ""
    for words in map(str.split, pathlib.Path("proto", file).read_text().replace("(", " ").splitlines()):
        if words[:1] == ["package"]:
            package = words[1].rstrip(";")
        elif words[:1] == ["service"]:
            service = words[1]
        elif words[:1] == ["rpc"]:
            yield f"/{package}.{service}/{words[1]}"


def code_of(channel, method, token):
    try:
        list(channel.stream_stream(method)(iter([b""]), metadata=[("sluice-token", token)] * bool(token), timeout=20))
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def test_every_call_needs_the_token(job, tmp_path):
    """Mailboxes run only beside NCCL; //rpc:session_test calls theirs."""
    methods = [name for file in ("control.proto", "driver.proto") for name in methods_in(file) if "Mailbox" not in name]
    assert len(methods) >= 15
    with client.serving(job, tmp_path / "out", *TWO) as (driver, _):
        right = driver.token[0][1]
        for token in ["", "wrong", right[:-1], right[:-1] + "x", right + "0"]:
            assert {name: code_of(driver.channel, name, token) for name in methods} == dict.fromkeys(
                methods, Code.UNAUTHENTICATED
            )
            assert [code_of(driver.channel, name, token) for name in REFLECTION] == [Code.CANCELLED] * 2
        assert code_of(driver.channel, REFLECTION[0], right) == Code.OK
        assert code_of(driver.channel, "/grpc.health.v1.Health/Check", "") == Code.OK
        # None of them has run: the lease holds, and the job goes on.
        driver.call("ZeroGradients")


def listening_addresses(pid):
    sockets = set()
    for descriptor in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError):
            for row in map(str.split, pathlib.Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
                if f"socket:[{row[9]}]" in sockets and (row[3] == "0A" or table.startswith("udp")):
                    yield row[1].split(":")[0]


@pytest.mark.parametrize("transports", [{}, {"UCX_TLS": "tcp"}], ids=["shared memory", "tcp"])
def test_a_job_on_one_host_listens_on_loopback_only(job, tmp_path, transports):
    # As under torchrun --standalone, which gives the host's public name.
    variables = {"MASTER_ADDR": socket.gethostname(), "LOCAL_WORLD_SIZE": 2} | transports
    with harness.workers([harness.SLUICE, "worker", job, *ENDLESS], 2, variables_of=lambda _: variables) as workers:
        harness.wait_for_step(tmp_path / "out", 1)
        addresses = [address for worker in workers for address in listening_addresses(worker.pid)]
    assert len(addresses) > (1 if transports else 0)
    assert set(addresses) <= {"0100007F", "0000000000000000FFFF00000100007F"}


def test_the_token_is_only_in_the_environment_and_the_job_file(job, tmp_path):
    out = tmp_path / "out"
    command = [harness.SLUICE, "run", job, *TWO, *ENDLESS, "checkpoint.every=20"]
    with harness.started(command, stdout=subprocess.PIPE, GRPC_VERBOSITY="debug") as supervisor:
        harness.wait_for_step(out, 1)
        token = json.loads((out / "job.json").read_text())["token"]
        assert (out / "job.json").stat().st_mode & 0o777 == 0o600
        seen = [pathlib.Path(f"/proc/{pid}/cmdline").read_text() for pid in harness.children(supervisor.pid)]
        for name in ("status", "stop"):
            result = harness.sluice(name, out)
            assert result.returncode == 0
            seen += [result.stdout, result.stderr]
        seen += supervisor.communicate(timeout=harness.TIMEOUT)
    seen += [path.read_text(errors="replace") for path in out.rglob("*") if path.is_file()]
    assert len(token) == 64
    assert not any(token in text for text in seen)


def certificates(folder):
    """The commands of docs/security.md."""
    page = pathlib.Path("docs/security.md").read_text()
    script = next(block for block in page.split("```") if block.startswith("sh\nopenssl")).removeprefix("sh\n")
    folder.mkdir()
    path = f"{sys.prefix}/bin:{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], cwd=folder, env={"PATH": path}, check=True, capture_output=True)
    return {"authority": folder / "authority.pem", "key": folder / "sluice.key", "certificate": folder / "sluice.pem"}


def test_mutual_tls(job, tmp_path):
    ours, theirs = certificates(tmp_path / "ours"), certificates(tmp_path / "theirs")
    out = tmp_path / "out"
    settings = [f"network.tls_{name}={path}" for name, path in ours.items()]
    with harness.started([harness.SLUICE, "run", job, *TWO, *ENDLESS, *settings]) as supervisor:
        harness.wait_for_step(out, 1)
        place = json.loads((out / "job.json").read_text())

        def status(channel):
            with channel:
                return code_of(channel, "/sluice.proto.Coordinator/Status", place["token"])

        def secure(holder):
            own = [holder[name].read_bytes() for name in ("key", "certificate")] if holder else []
            credentials = grpc.ssl_channel_credentials(ours["authority"].read_bytes(), *own)
            return grpc.secure_channel(
                place["address"], credentials, [*NO_PROXY, ("grpc.ssl_target_name_override", "sluice")]
            )

        assert status(secure(ours)) == Code.OK
        strangers = [grpc.insecure_channel(place["address"], NO_PROXY), secure(None), secure(theirs)]
        assert list(map(status, strangers)) == [Code.UNAVAILABLE] * 3
        assert harness.sluice("stop", out).returncode == 0
        assert harness.finish(supervisor)[0] == 75

    mixed = harness.sluice("run", job, *settings, f"network.tls_key={theirs['key']}")
    assert (mixed.returncode, "the key is not the certificate's" in mixed.stderr) == (1, True)
