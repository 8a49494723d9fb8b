"""The programs in examples/, and the docs' quotations of them."""

import os
import pathlib
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from tests import harness

SCHEDULES = ["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "v_half", "dualpipev"]
RINGS = os.path.abspath("examples/rings")


def launch(name, folder, ranks, schedule):
    """Returns what rank 0 printed, and the weights."""
    folder = folder / f"{ranks} {schedule}"
    folder.mkdir()
    command = [os.path.abspath(f"examples/{name}"), schedule]
    with harness.workers(command, ranks, cwd=folder, stdout=subprocess.PIPE) as processes:
        outputs = [process.communicate(timeout=harness.TIMEOUT) for process in processes]
        assert [process.returncode for process in processes] == [0] * ranks, outputs
    return outputs[0][0], (folder / f"{name}.safetensors").read_bytes()


def test_the_mlp_learns_the_same_under_every_schedule_and_loads_in_pytorch(tmp_path):
    printed, weights = launch("mlp", tmp_path, 1, "auto")
    for schedule in SCHEDULES:
        assert launch("mlp", tmp_path, 3, schedule) == (printed, weights), schedule
    model = torch.nn.ModuleDict({f"fc{i}": torch.nn.Linear(32 if i else 1, 1 if i == 3 else 32) for i in range(4)})
    model.load_state_dict(safetensors.torch.load(weights))
    x = torch.linspace(-3, 3, 50)[:, None]
    y = model.fc3(model.fc2(model.fc1(model.fc0(x).tanh()).tanh()).tanh())
    assert (y - x.sin()).square().mean() < 0.01


def test_the_unet_learns_the_same_under_every_schedule(tmp_path):
    printed, weights = launch("unet", tmp_path, 1, "auto")
    for schedule in SCHEDULES:
        assert launch("unet", tmp_path, 2, schedule) == (printed, weights), schedule
    assert float(printed.removeprefix("[10, 1, 16, 16] accuracy ")) > 0.9
    assert safetensors.torch.load(weights)["up1.1.num_batches_tracked"] == 30 * 3


def test_the_early_exit_learns_the_same_under_every_schedule(tmp_path):
    printed, weights = launch("early_exit", tmp_path, 1, "auto")
    for schedule in SCHEDULES:
        assert launch("early_exit", tmp_path, 3, schedule) == (printed, weights), schedule
    assert float(printed.split()[-1]) < 0.01


def test_a_registered_model_has_every_command(tmp_path):
    def rings(command, *settings):
        return harness.sluice(command, "examples/rings.yaml", f"output={tmp_path}/out", *settings, program=RINGS)

    assert "samples/s" in rings("run").stdout
    trained = harness.metrics(tmp_path / "out")
    assert trained[0]["metrics"]["accuracy"] < 0.6 < 0.95 < trained[-1]["metrics"]["accuracy"]
    weights = harness.weights(tmp_path / "out")
    assert harness.sluice("run", tmp_path / "out/config.yaml", program=RINGS).returncode == 0
    assert harness.weights(tmp_path / "out") == weights

    (tmp_path / "out/model").rename(tmp_path / "trained")
    assert rings("run", f"model.path={tmp_path}/trained", "train.steps=1", "parallel.data=2").returncode == 0
    assert harness.metrics(tmp_path / "out")[0]["metrics"]["accuracy"] > 0.95
    assert "hidden" in rings("plan", "parallel.pipeline=5", "schedule.kind=1f1b").stdout
    assert "6 of 6 gradients match" in rings("verify").stdout
    for setting, message in {
        "model.name=ring": 'did you mean "rings"',
        "model.path=examples/rings.yaml": "rings.yaml: not a safetensors file",
        "data.sequence_length=5": "is for a model that takes tokens",
    }.items():
        result = rings("run", setting)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert "has not registered" in harness.sluice("run", "examples/rings.yaml").stderr


def drive(folder, *driver):
    with harness.started([harness.SLUICE, "run", "--serve", "examples/tiny_gpt.yaml", f"output={folder}"]) as job:
        environment = os.environ | {"PYTHONPATH": "proto"}
        printed = subprocess.check_output([*driver, folder], text=True, env=environment, timeout=harness.TIMEOUT)
        assert harness.finish(job) == (0, "")
    assert (folder / "model/model.safetensors").exists()
    return {line.split()[0]: float(line.split()[-1]) for line in printed.splitlines()}


def test_the_cpp_driver_teaches_its_answer(tmp_path):
    assert 0.1 < drive(tmp_path, "examples/cpp_driver")["probability"] <= 1


def test_the_python_driver_moves_the_preference(tmp_path):
    scores = drive(tmp_path, sys.executable, "examples/python_driver.py")
    assert scores["Nay"] + 3 < scores["Aye"] < 0


@pytest.mark.parametrize("page", ["communication", "driver", "layers", "library", "preferences", "python", "workers"])
def test_the_docs_quote_the_examples(page):
    def lines(text):
        return "\n".join(line.strip() for line in text.splitlines())

    sources = [
        lines(path.read_text())
        for path in pathlib.Path("examples").rglob("*.*")
        if path.suffix in (".cc", ".py", ".yaml")
    ]
    blocks = re.findall(r"```(?:cpp|python|yaml)\n(.*?)```", pathlib.Path(f"docs/{page}.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        assert any(lines(block) in source for source in sources), block
