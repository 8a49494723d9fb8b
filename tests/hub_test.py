"""Models by name, from a stand-in for the hub on loopback."""

import collections
import http.server
import json
import os
import threading

import huggingface_hub
import pytest

from tests import harness, oracle

COMMIT = "c0ffee" + "0" * 34


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.append((self.path, self.headers["Authorization"]))
        name = self.path.rsplit("/", 1)[1]
        if hub.errors:
            return self.answer(hub.errors.pop(), headers={"Retry-After": 0})
        if self.path.startswith("/store/"):
            return self.send_file(name)
        if hub.gated and "/resolve/" in self.path:
            return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        if self.headers["Authorization"] != "Bearer secret" or "/me/model/" not in self.path:
            return self.answer(401)
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            return self.answer(200, json.dumps({"sha": COMMIT, "siblings": files}).encode())
        # Under another host name, as the hub's large files are.
        return self.answer(302, headers={"Location": f"http://localhost:{hub.server_port}/store/{name}"})

    def send_file(self, name):
        """A broken file stops one byte short, and with `limit` every answer stops after that many bytes."""
        hub = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        body = (hub.folder / name).read_bytes()
        size = len(body)
        sent = body[start : size - (name == hub.broken)][: hub.limit]
        hub.sent[name] += len(sent)
        headers = {"Content-Length": size - start} | (
            {"Content-Range": f"bytes {start}-{size - 1}/{size}"} if start else {}
        )
        self.answer(206 if start else 200, sent, headers)

    def answer(self, code, body=b"", headers=None):
        self.send_response(code)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked, server.broken = tmp_path / "gpt", [], None
        server.errors, server.gated, server.ranges, server.limit = [], False, True, None
        server.sent = collections.Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    job = oracle.make_job(tmp_path, shard_size="50KB")
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "no_proxy": "*",
    }

    def run(name="me/model", **more):
        return harness.sluice(
            "run", job, f"model.path={name}", "parallel.pipeline=2", env=os.environ | variables | more
        )

    return run


def test_a_model_is_downloaded_once_into_the_clients_cache(hub, run, tmp_path):
    job = tmp_path / "job.yaml"
    (tmp_path / "gpt/pytorch_model.bin").write_text("not wanted")
    for result, code, message in [
        (run(HF_HUB_OFFLINE="1"), 2, "HF_HUB_OFFLINE is set"),
        (run(), 2, "needs a valid HF_TOKEN"),
        (run("me/other", HF_TOKEN="secret"), 2, "me/other: no such folder, nor a model on the hub"),
    ]:
        assert (result.returncode, message in result.stderr) == (code, True), result.stderr
    shard = hub.broken = sorted(path.name for path in hub.folder.glob("model-*"))[-1]
    broken = run(HF_TOKEN="secret")
    assert (broken.returncode, hub.broken in broken.stderr) == (1, True)

    hub.broken = None
    hub.asked.clear()
    assert run(HF_TOKEN="secret").returncode == 0
    assert [token for path, token in hub.asked if path.startswith("/store/")] == [None, None]
    assert hub.sent[shard] == (hub.folder / shard).stat().st_size
    harness.train(job, tmp_path / "local")
    assert harness.weights(tmp_path / "out") == harness.weights(tmp_path / "local")

    hub.asked.clear()
    assert (run().returncode, run(f"me/model@{COMMIT}").returncode, hub.asked) == (0, 0, [])
    snapshot = huggingface_hub.snapshot_download("me/model", cache_dir=tmp_path / "home/hub", local_files_only=True)
    assert oracle.load(snapshot).config.n_layer == 4
    assert "pytorch_model.bin" not in os.listdir(snapshot)


def test_a_busy_hub_and_a_bad_line_only_slow_a_download(hub, run, tmp_path):
    hub.errors, hub.limit = [503, 429, 500], 30_000
    (tmp_path / "secret").write_text("secret\n")
    assert run(HF_TOKEN_PATH=str(tmp_path / "secret"), HUGGINGFACE_HUB_CACHE=str(tmp_path / "old")).returncode == 0
    [snapshot] = (tmp_path / "old").glob("*/snapshots/*")
    for file in hub.folder.iterdir():
        assert (snapshot / file.name).read_bytes() == file.read_bytes()
        assert hub.sent[file.name] == file.stat().st_size


def test_a_server_without_ranges_sends_a_file_again(hub, run, tmp_path):
    hub.ranges, hub.broken = False, "config.json"
    assert run(HUGGING_FACE_HUB_TOKEN="secret").returncode == 1
    hub.broken = None
    assert run(HUGGING_FACE_HUB_TOKEN="secret").returncode == 0
    [file] = (tmp_path / "home").glob("hub/*/snapshots/*/config.json")
    assert file.read_bytes() == (hub.folder / "config.json").read_bytes()


def test_a_gated_model_is_told_from_a_missing_one(hub, run):
    hub.gated = True
    result = run(HF_TOKEN="secret")
    assert (result.returncode, "is a gated model: accept its licence" in result.stderr) == (2, True)


def test_a_snapshot_that_lacks_a_file_is_completed(hub, run, tmp_path):
    (hub.folder / "chat_template.jinja").write_text("{{ messages }}")
    assert run(HF_TOKEN="secret").returncode == 0
    [file] = (tmp_path / "home").glob("hub/*/snapshots/*/chat_template.jinja")
    file.unlink()
    assert "may lack a chat template" in run().stderr
    assert (run(HF_TOKEN="secret").stderr, file.exists()) == ("", True)
