"""Installs the Python package outside the checkout, and runs the README's example. tools/package-check runs it."""

import pathlib
import re
import shutil
import sys

import pytest
import torch
import transformers

from tests.package.package_test import ROOT, shell

MODEL = "HuggingFaceTB/SmolLM2-135M"
[EXAMPLE] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
# Both have their own protobuf, gRPC and Abseil.
OTHERS = """import grpc, google.protobuf.struct_pb2
assert google.protobuf.struct_pb2.Value(number_value=1).SerializeToString()
server = grpc.server(__import__("concurrent.futures").futures.ThreadPoolExecutor())
port = server.add_insecure_port("127.0.0.1:0")
server.start()
"""
AFTERWARDS = """
grpc.channel_ready_future(grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])).result(30)
server.stop(0)
print(open("/proc/self/maps").read(), file=open("maps", "w"))
"""


def new_environment(folder):
    """It sees the test environment's torch."""
    shell(f"{sys.executable} -m venv --system-site-packages env", folder)
    return folder / "env/bin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Built once, from a git URL. pip's cache keeps the wheel, which is then installed in another environment."""
    folder = tmp_path_factory.mktemp("git")
    git = f"git --git-dir={folder}/remote/.git --work-tree={ROOT} -c user.name=test -c user.email=test@localhost"
    shell(f"git init -q -b main {folder}/remote && {git} add --all && {git} commit -qm sluice", ROOT)
    commit = shell("git -C remote rev-parse HEAD", folder).strip()
    install = (
        f"{new_environment(folder)}/pip install --no-build-isolation --no-index git+file://{folder}/remote@{commit}"
    )
    shell(install, folder, PIP_CACHE_DIR=folder / "cache", PIP_NO_CACHE_DIR="")
    assert shell("env/bin/sluice --version", folder).split()[-1] in shell("env/bin/pip show sluice-train", folder)
    [wheel] = (folder / "cache").rglob("sluice_train-*.whl")
    second = tmp_path_factory.mktemp("wheel")
    shell(f"{new_environment(second)}/pip install --no-index {wheel}", second)
    shutil.rmtree(folder)
    yield second
    shutil.rmtree(second)


def test_the_readmes_example_fine_tunes_a_real_model_beside_grpc(installed):
    assert MODEL in EXAMPLE
    (installed / "train.py").write_text(OTHERS + EXAMPLE + AFTERWARDS)
    # bf16 is very slow on most processors.
    (installed / "train.py").write_text(
        (installed / "train.py").read_text().replace("dtype=torch.bfloat16", "dtype=torch.float32")
    )
    losses = [
        float(loss)
        for loss in re.findall(r"loss=([\d.]+)", shell("env/bin/sluice run train.py parallel.pipeline=2", installed))
    ]
    assert losses[-1] < losses[0] / 2
    tuned, base = (
        transformers.AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)
        for each in (installed / "tuned", MODEL)
    )
    assert not torch.equal(tuned.model.norm.weight, base.model.norm.weight)
    # Nothing is loaded from the environments of the build.
    own = {pathlib.Path(path) for path in re.findall(r" (/\S+\.so\S*)", (installed / "maps").read_text())}
    assert not [path for path in own if re.search(r"/envs/(cxx|text|highway|libtorch)-", str(path))]
    assert any(path.name.startswith("libsluice_grpc") for path in own)


def test_the_command_trains_from_a_config(installed):
    assert "Wrote the model" in shell(f"env/bin/sluice run {ROOT}/examples/tiny_gpt.yaml train.steps=3", installed)
