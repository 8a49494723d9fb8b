"""Models by name, from a stand-in for the hub on loopback."""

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
        if self.path.startswith("/store/"):
            body = (hub.folder / name).read_bytes()
            return self.answer(200, body[:-1] if name == hub.broken else body, {"Content-Length": len(body)})
        if self.headers["Authorization"] != "Bearer secret" or "/me/model/" not in self.path:
            return self.answer(401)
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            return self.answer(200, json.dumps({"sha": COMMIT, "siblings": files}).encode())
        # Under another host name, as the hub's large files are.
        return self.answer(302, headers={"Location": f"http://localhost:{hub.server_port}/store/{name}"})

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
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_into_the_clients_cache(hub, tmp_path):
    job = oracle.make_job(tmp_path, shard_size="50KB")
    (tmp_path / "gpt/pytorch_model.bin").write_text("not wanted")
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "no_proxy": "*",
    }

    def run(name="me/model", **more):
        return harness.sluice(
            "run", job, f"model.path={name}", "parallel.pipeline=2", env=os.environ | variables | more
        )

    for result, code, message in [
        (run(HF_HUB_OFFLINE="1"), 2, "HF_HUB_OFFLINE is set"),
        (run(), 2, "needs HF_TOKEN"),
        (run("me/other", HF_TOKEN="secret"), 2, "me/other: no such folder, nor a model on the hub"),
    ]:
        assert (result.returncode, message in result.stderr) == (code, True), result.stderr
    hub.broken = sorted(path.name for path in hub.folder.glob("model-*"))[-1]
    broken = run(HF_TOKEN="secret")
    assert (broken.returncode, hub.broken in broken.stderr) == (1, True)

    hub.broken = None
    hub.asked.clear()
    assert run(HF_TOKEN="secret").returncode == 0
    assert [token for path, token in hub.asked if path.startswith("/store/")] == [None, None]
    harness.train(job, tmp_path / "local")
    assert harness.weights(tmp_path / "out") == harness.weights(tmp_path / "local")

    hub.asked.clear()
    assert (run().returncode, run(f"me/model@{COMMIT}").returncode, hub.asked) == (0, 0, [])
    snapshot = huggingface_hub.snapshot_download("me/model", cache_dir=tmp_path / "home/hub", local_files_only=True)
    assert oracle.load(snapshot).config.n_layer == 4
    assert "pytorch_model.bin" not in os.listdir(snapshot)
