"""A run that ends badly says so, and a lost terminal or changed data loses no work."""

import json
import os
import signal
import struct
import subprocess

import pytest

from tests import harness, oracle, texts

ENDLESS = "train.steps=1000000"


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path)


def failure(*arguments):
    result = harness.sluice(*arguments)
    assert result.returncode != 0, result.stdout
    return result.stderr


@pytest.mark.parametrize(
    "settings", [["train.steps=1"], ["train.steps=5", "parallel.pipeline=2"], ["train.steps=1", "checkpoint.every=1"]]
)
def test_weights_that_are_not_finite_are_not_exported(job, tmp_path, settings):
    for _ in range(2):
        assert "finite" in failure("run", job, "optimizer.lr=1e39", *settings)
    assert not (tmp_path / "out/model").exists()


def test_a_run_that_ends_in_skipped_steps_fails(job, tmp_path):
    # The first step leaves weights that are finite, but too large for a finite gradient.
    assert "not finite in the last 4 of 5 steps" in failure("run", job, "optimizer.lr=1e30", "train.steps=5")
    assert not (tmp_path / "out/model").exists()


def test_an_export_that_overflows_fails_and_keeps_the_weights(job, tmp_path):
    error = failure("run", job, "optimizer.lr=1e5", "train.steps=1", "model.export_dtype=fp16", "parallel.pipeline=2")
    assert "overflows fp16" in error
    assert "step 1 is saved in" in error
    assert "overflows fp16" in failure("export", job, tmp_path / "half")
    assert harness.sluice("export", job, tmp_path / "whole", "--dtype=bf16").returncode == 0
    assert not (tmp_path / "out/model").exists()
    assert not (tmp_path / "half").exists()


@pytest.mark.parametrize("change", ["overwritten", "shortened"])
def test_a_token_file_that_changes_ends_the_job_saved(job, tmp_path, change):
    with harness.started([harness.SLUICE, "run", job, ENDLESS, "parallel.pipeline=3"]) as process:
        harness.wait_for_step(tmp_path / "out", 2)
        with (tmp_path / "tokens.bin").open("r+b") as file:
            file.truncate(1024) if change == "shortened" else os.pwrite(file.fileno(), b"\1\0", 2000)
        code, error = harness.finish(process)
    assert (code, "tokens.bin" in error, "changed" in error) == (2, True, True), error
    assert harness.checkpoints(tmp_path / "out") == [f"step-{harness.steps_logged(tmp_path / 'out')}"]


def test_a_resume_notices_any_edit(job, tmp_path):
    records = [{"input_ids": [number % 100, 1, 2]} for number in range(2000)]
    settings = [f"data.path={texts.write_lines(tmp_path / 'a.jsonl', records)}", "checkpoint.every=10"]
    harness.train(job, tmp_path / "out", *settings)
    records[3]["input_ids"][1] = 9
    texts.write_lines(tmp_path / "a.jsonl", records)
    assert "belongs to another job: the content of the data" in failure("run", job, *settings, "train.steps=12")


def test_a_finished_job_lists_the_settings_that_had_no_effect(job, tmp_path):
    harness.train(job, tmp_path / "out", "checkpoint.every=10")
    printed = harness.sluice("run", job, "checkpoint.every=10", "optimizer.lr=0.5").stdout
    assert "optimizer.lr: 3e-04 -> 0.5" in printed
    assert "To start afresh, choose another output" in printed


@pytest.mark.parametrize("whole_group", [False, True])
def test_a_hang_up_saves(job, tmp_path, whole_group):
    with harness.started(["setsid", harness.SLUICE, "run", job, ENDLESS, "parallel.pipeline=2"]) as process:
        harness.wait_for_step(tmp_path / "out", 2)
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGHUP)
        assert "stopped by SIGHUP after step" in harness.finish(process)[1]
    assert harness.checkpoints(tmp_path / "out") == [f"step-{harness.steps_logged(tmp_path / 'out')}"]


def test_a_job_under_nohup_outlives_its_terminal_and_its_reader(job, tmp_path):
    command = ["nohup", harness.SLUICE, "run", job, "train.steps=150", "parallel.pipeline=2"]
    with harness.started(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        assert process.wait(harness.TIMEOUT) == 0
    assert harness.steps_logged(tmp_path / "out") == 150
    assert (tmp_path / "out/model").exists()


def test_tensors_that_overlap_are_refused(tmp_path):
    job = oracle.make_job(tmp_path)
    file = tmp_path / "gpt/model.safetensors"
    data = file.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    header["transformer.ln_f.bias"] = header["transformer.ln_f.weight"]
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
    assert "overlap" in failure("run", job)


@pytest.mark.parametrize(
    "name",
    [
        "pytorch_model-00001-of-00002.bin",
        "original/consolidated.00.pth",
        "a.Q4.gguf",
        "tf_model.h5",
        "consolidated.safetensors",
    ],
)
def test_weights_in_another_format_are_named(job, tmp_path, name):
    (tmp_path / "gpt" / name).parent.mkdir(exist_ok=True)
    for each in (name, "optimizer.pt"):
        (tmp_path / "gpt" / each).write_text("x")
    assert name in failure("run", job, "model.init=pretrained")
    (tmp_path / "gpt/config.json").unlink()
    assert name in failure("run", job, "model.init=pretrained")
