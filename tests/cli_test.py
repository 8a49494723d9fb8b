"""The commands, the data formats and the output folder."""

import re
import shutil

import pytest

from tests import harness

TOKENS = harness.random_tokens(500)


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path, tokens=TOKENS)


def test_the_example_learns(tmp_path):
    shutil.copytree("examples", tmp_path / "examples")
    # As under `bazel run`, which starts the program elsewhere.
    result = harness.sluice("run", "examples/tiny_gpt.yaml", env={"BUILD_WORKING_DIRECTORY": str(tmp_path)}, cwd="/")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"step 200/200  epoch \d+\.\d\d  loss \S+  lr \S+  grad norm \S+  ", result.stdout)
    assert "\r" not in result.stdout
    output = tmp_path / "runs/tiny_gpt"
    assert sorted(path.name for path in output.iterdir()) == [
        "config.yaml",
        "metrics.jsonl",
        "model",
        "plan.json",
        "tensorboard",
    ]
    metrics = harness.metrics(output)
    assert [line["step"] for line in metrics] == list(range(1, 201))
    assert metrics[0]["loss"] > 5
    assert metrics[-1]["loss"] < 1
    for line in metrics:
        assert line["tokens_per_s"] == pytest.approx(16 * 64 * 1000 / line["step_ms"])
        assert [1 <= count <= 8 for count in line["peak_outstanding"]] == [True, True]
        assert [0 <= share < 1 for share in line["idle_fraction"]] == [True, True]
        assert [size > 0 for size in line["peak_memory_bytes"]] == [True, True]


@pytest.mark.parametrize(
    ("files", "overrides"),
    [
        ({"a.bin": harness.llmc(TOKENS, wide=True)}, ["data.path=shards/a.bin"]),
        ({"a.bin": harness.uint16(TOKENS)}, ["data.path=shards/a.bin", "data.format=uint16"]),
        ({"a.txt": bytes(TOKENS)}, ["data.path=shards/a.txt", "data.format=text", "data.tokenizer=bytes"]),
        (
            {"c": harness.llmc(TOKENS[77:]), "b": harness.llmc([]), "a": harness.llmc(TOKENS[:77]), ".hidden": b"x"},
            ["data.path=shards"],
        ),
        ({"t 1": harness.llmc(TOKENS[:5]), "t 2": harness.llmc(TOKENS[5:]), "other": b"x"}, ["data.path=shards/t *"]),
    ],
)
def test_every_format_gives_the_same_run(job, tmp_path, monkeypatch, files, overrides):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").mkdir()
    for name, contents in files.items():
        (tmp_path / "shards" / name).write_bytes(contents)
    harness.train(job, tmp_path / "plain")
    harness.train(job, tmp_path / "other", *overrides)
    assert harness.weights(tmp_path / "other") == harness.weights(tmp_path / "plain")


def test_defaults_make_one_epoch_and_the_resolved_config_repeats_it(job, tmp_path):
    job.write_text("model: {path: gpt, init: random}\ndata: {path: tokens.bin}\ntrain: {device: cpu}")
    first = harness.train(job, tmp_path / "out", "parallel.pipeline=2")
    # 15 samples of the model's full length, in batches of 8.
    assert [round(line["tokens_per_s"] * line["step_ms"] / 1000) for line in first] == [8 * 32, 7 * 32]
    harness.train(tmp_path / "out/config.yaml", tmp_path / "again")
    assert harness.weights(tmp_path / "again") == harness.weights(tmp_path / "out")


def test_another_run_keeps_the_earlier_results(job, tmp_path):
    output = tmp_path / "out"
    runs = [(harness.train(job, output, f"train.seed={seed}"), harness.weights(output)) for seed in range(3)]
    assert len({weights for _, weights in runs}) == 3
    assert [
        (harness.metrics(output / kept), harness.weights(output / kept)) for kept in ("earlier/1", "earlier/2", ".")
    ] == runs


def test_a_diverged_run_fails_without_an_export(job, tmp_path):
    result = harness.sluice("run", job, "optimizer.lr=1e30", "train.steps=30", "parallel.pipeline=2")
    assert result.returncode == 1
    assert "not finite for 10 steps in a row" in result.stderr
    last = harness.metrics(tmp_path / "out")[-1]
    assert (last["skipped"], last["grad_norm"]) == (True, None)
    assert not (tmp_path / "out/model").exists()
