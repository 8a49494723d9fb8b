"""Release 0.1's programs, configs and stopped jobs, unchanged, against today's tree."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests import harness

HERE = pathlib.Path("tests/release_0_1").absolute()
# By job, how far a loss may be from 0.1's. In bf16 the order of the roundings differs.
JOBS = {"lora": 1e-5, "bf16": 5e-3, "chat": 1e-5}


def printed_by(program, folder):
    with harness.workers([HERE / program], 2, cwd=folder, stdout=subprocess.PIPE) as processes:
        outputs = [process.communicate(timeout=harness.TIMEOUT) for process in processes]
        assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs[0][0]


def losses_of(metrics):
    return [line["loss"] for line in metrics]


def test_the_trainers_learn(tmp_path):
    assert float(printed_by("mlp", tmp_path).split("step 100 loss ")[1].split()[0]) < 0.01
    assert float(printed_by("unet", tmp_path).split("accuracy ")[1]) > 0.9


def test_the_collectives_sum(tmp_path):
    first_columns = sum(7 * row + column for row in range(5) for column in range(4))
    assert printed_by("collectives", tmp_path) == f"[5, 4] sums to {2 * first_columns}\n"


def test_the_registered_model_trains(tmp_path):
    assert (
        harness.sluice("run", HERE / "examples/rings.yaml", f"output={tmp_path}", program=HERE / "rings").returncode
        == 0
    )
    assert harness.metrics(tmp_path)[-1]["metrics"]["accuracy"] > 0.95


@pytest.mark.parametrize("name", ["tiny_gpt", "chat"])
def test_a_config_trains_on_the_same_losses(tmp_path, name):
    """The chat config's own model would have to be downloaded, so a small one takes its place."""
    settings = {
        "tiny_gpt": ["train.steps=20"],
        "chat": [f"model.path={HERE}/jobs/llama", f"data.cache={tmp_path}/cache"],
    }
    metrics = harness.train(HERE / f"examples/{name}.yaml", tmp_path / "out", *settings[name])
    expected = json.loads((HERE / "jobs/losses.json").read_text())[f"examples/{name}"]
    assert losses_of(metrics) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("language", ["cpp", "python"])
def test_a_driver_teaches_its_answer(tmp_path, language):
    driver = {"cpp": [HERE / "cpp_driver"], "python": [sys.executable, HERE / "examples/python_driver.py"]}[language]
    with harness.started(
        [harness.SLUICE, "run", "--serve", HERE / "examples/tiny_gpt.yaml", f"output={tmp_path}"]
    ) as job:
        environment = os.environ | {"PYTHONPATH": str(HERE)}
        printed = subprocess.check_output([*driver, tmp_path], text=True, env=environment, timeout=harness.TIMEOUT)
        assert harness.finish(job) == (0, "")
    scores = {line.split()[0]: float(line.split()[-1]) for line in printed.splitlines()}
    assert scores["probability"] > 0.1 if language == "cpp" else scores["Nay"] + 3 < scores["Aye"]


def resumed(folder, name, *settings):
    """Each job ran on two ranks, and stopped after 3 of its 6 steps."""
    if not folder.exists():
        shutil.copytree(HERE / "jobs", folder)
    return harness.train(folder / f"{name}.yaml", folder / name, *settings)


@pytest.mark.parametrize("name", JOBS)
def test_a_stopped_job_resumes_and_follows_its_losses(tmp_path, name):
    metrics = resumed(tmp_path / "jobs", name)
    assert [line["step"] for line in metrics] == [4, 5, 6]
    assert losses_of(metrics) == pytest.approx(
        json.loads((HERE / "jobs/losses.json").read_text())[name][3:], abs=JOBS[name]
    )
    assert harness.sluice("export", HERE / f"jobs/{name}/checkpoints/step-3", tmp_path / "model").returncode == 0


def test_a_bf16_job_keeps_its_fp32_residual_stream_through_later_checkpoints(tmp_path):
    resumed(tmp_path / "twice", "bf16", "train.steps=4")
    kept = losses_of(resumed(tmp_path / "twice", "bf16"))
    assert kept == losses_of(resumed(tmp_path / "fp32", "bf16", "train.fp32_residual=true"))
    assert kept != losses_of(resumed(tmp_path / "bf16", "bf16", "train.fp32_residual=false"))


def test_a_job_whose_data_is_now_read_differently_resumes_and_says_so(tmp_path):
    """0.1 ignored `weight` and `label`, so it saved this very checkpoint for the changed file."""
    shutil.copytree(HERE / "jobs", tmp_path / "jobs")
    data = tmp_path / "jobs/chat.jsonl"
    records = [json.loads(line) for line in data.read_text().splitlines()]
    records[0]["messages"][-1]["weight"] = 0
    records[1]["label"] = False
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    result = harness.sluice("run", tmp_path / "jobs/chat.yaml", f"output={tmp_path}/jobs/chat")
    assert result.returncode == 0, result.stderr
    assert "reads the data differently" in result.stderr
    assert 'cannot use the field "label"' in result.stderr
    assert [line["step"] for line in harness.metrics(tmp_path / "jobs/chat")] == [4, 5, 6]


def test_a_chat_job_keeps_its_padding_through_later_checkpoints(tmp_path):
    def last_step(name, *settings):
        step = resumed(tmp_path / name, "chat", "schedule.microbatches=2", *settings)[-1]
        return step["loss"], step["grad_norm"]

    last_step("twice", "train.steps=4")
    assert last_step("twice") == last_step("padded", "data.padding=longest") != last_step("packed", "data.padding=none")
