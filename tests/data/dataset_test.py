"""Data files as people save them, held-out data, and what a run reports."""

import json
import math
import pathlib
import random
import struct

import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator

from tests import harness, oracle, texts

_dice = random.Random(1)
EXAMPLES = [{"input_ids": _dice.choices(range(101), k=_dice.randint(4, 30))} for _ in range(23)]
for _example in EXAMPLES:
    _example["labels"] = [-100 if _dice.random() < 0.3 else token for token in _example["input_ids"][:-1]] + [7]
ONE_EPOCH = ["train.steps=null", "data.sequence_length=null", oracle.NO_DROPOUT, "optimizer.lr=1e-3"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return oracle.make_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def lines(job):
    return f"data.path={texts.write_lines(job.parent / 'examples.jsonl', EXAMPLES)}"


@pytest.mark.parametrize(
    "layout", [["parallel.pipeline=2", "schedule.kind=auto"], ["parallel.data=2", "parallel.tensor=2"]]
)
def test_examples_of_any_length_follow_transformers(job, lines, tmp_path, layout):
    metrics = harness.train(job, tmp_path, lines, *ONE_EPOCH, *layout)
    expected = oracle.train_on_examples(oracle.load(job.parent / "gpt"), EXAMPLES, batch_size=7, lr=1e-3)
    assert [line["loss"] for line in metrics] == pytest.approx(expected, abs=1e-5, rel=0)
    tokens = sum(line["tokens_per_s"] * line["step_ms"] / 1000 for line in metrics)
    assert tokens == pytest.approx(sum(len(each["input_ids"]) - 1 for each in EXAMPLES))


def test_examples_are_truncated_only_if_asked(job, lines, tmp_path):
    long = [number for number, each in enumerate(EXAMPLES, start=1) if len(each["input_ids"]) > 20]
    settings = ["run", job, f"output={tmp_path}", lines, *ONE_EPOCH, "data.sequence_length=20"]
    refused = harness.sluice(*settings)
    assert refused.returncode == 2
    assert f"examples.jsonl:{long[0]}: has" in refused.stderr
    assert (
        f"truncated {len(long)} of 23 examples to 20 tokens" in harness.sluice(*settings, "data.truncate=true").stderr
    )
    cut = [{key: value[:20] for key, value in each.items()} for each in EXAMPLES]
    expected = oracle.train_on_examples(oracle.load(job.parent / "gpt"), cut, batch_size=7, lr=1e-3)
    assert [line["loss"] for line in harness.metrics(tmp_path)] == pytest.approx(expected, abs=1e-5, rel=0)


def test_shuffled_epochs_are_the_same_on_every_layout_and_across_a_resume(job, lines, tmp_path):
    settings = [lines, *ONE_EPOCH, "data.shuffle=true", "checkpoint.every=99"]
    whole = harness.train(job, tmp_path / "whole", *settings, "train.epochs=2.5")
    assert len(whole) == math.ceil(58 / 7)
    harness.train(job, tmp_path / "parts", *settings, "train.steps=4", "parallel.pipeline=3")
    harness.train(job, tmp_path / "parts", *settings, "train.epochs=2.5", "parallel.pipeline=2")
    assert harness.weights(tmp_path / "parts") == harness.weights(tmp_path / "whole")


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
SAVED_LINES = SAVED | {
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "no mark": lambda text: text.encode("utf-16-le"),
}


@pytest.mark.parametrize(("name", "ways"), [("my data.jsonl", SAVED_LINES), ("my data.txt", SAVED)])
def test_files_as_people_save_them(job, tmp_path, name, ways):
    (tmp_path / "config.json").write_text(json.dumps(harness.MODEL | {"vocab_size": 256, "n_positions": 1 << 20}))
    path = tmp_path / name
    settings = [f"model.path={tmp_path}", f"data.path={path}", "data.tokenizer=bytes", f"data.cache={tmp_path}/cache"]
    # Longer than a block, so that characters and line ends fall across two.
    text = "".join(
        json.dumps({"text": f"é😀{'x' * (number % 7)}"}, ensure_ascii=False) + "\n" for number in range(13_000)
    )
    settings += ["data.sequence_length=999", "data.pack=true"]
    path.write_text(text)
    expected = texts.tokenized(job, *settings)
    assert len(expected) > 100
    for way, encode in ways.items():
        path.write_bytes(encode(text))
        assert texts.tokenized(job, *settings) == expected, way
    assert len(list((tmp_path / "cache").glob("*/*"))) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"input_ids": [1, 2],}', "not valid JSON"),
        (b"[1]", "expected a JSON object"),
        (b"12", "expected a JSON object"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"question": "a", "text": 5}', "but this has question (string), text (number)"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "it has 2 input_ids, but 1 labels"),
        (b'{"input_ids": [1, -2]}', "input_ids must be a list of whole numbers"),
        (b'{"input_ids": [1, 101]}', "token 101 is outside the model's vocabulary"),
        (b'{"input_ids": [0, 1, 2], "attention_mask": [0, 1, 1]}', "only mark padding at the end"),
    ],
)
def test_a_bad_line_is_named(job, tmp_path, line, message):
    (tmp_path / "data").mkdir()
    texts.write_lines(tmp_path / "data/a.jsonl", EXAMPLES)
    (tmp_path / "data/b.jsonl").write_bytes(b'{"input_ids": [1, 2]}\r\n\r\n' + line)
    result = harness.sluice("run", job, f"data.path={tmp_path}/data", f"output={tmp_path}/out")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "b.jsonl:3: " in result.stderr
    assert message in result.stderr


def test_text_is_tokenised_once_and_files_are_kept_apart(job, tmp_path):
    tokenizer = texts.save_tokenizer("llama3", tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(harness.MODEL | {"vocab_size": texts.VOCABULARY}))
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"The gate {name}\n")
    expected = [
        *tokenizer("The gate a\n")["input_ids"],
        tokenizer.eos_token_id,
        *tokenizer("The gate b\n")["input_ids"],
    ]
    settings = [
        f"model.path={tmp_path}/model",
        f"data.path={tmp_path}/*.txt",
        f"data.cache={tmp_path}/cache",
        "data.sequence_length=null",
    ]
    assert texts.tokenized(job, *settings)[0]["input_ids"] == expected
    [cache] = (tmp_path / "cache").glob("*/*")
    made = cache.stat().st_mtime_ns
    harness.train(job, tmp_path / "out", *settings, "model.init=random", "parallel.pipeline=2")
    assert cache.stat().st_mtime_ns == made
    cache.write_bytes(cache.read_bytes()[:-8])
    assert texts.tokenized(job, *settings)[0]["input_ids"] == expected


@pytest.mark.parametrize(("code", "form"), [(8, "H"), (4, "i"), (5, "q")])
def test_megatron_files(job, tmp_path, code, form):
    for name, tokens in (("a", oracle.TOKENS[:300]), ("b", oracle.TOKENS[300:])):
        lengths = [100, len(tokens) - 100]
        index = b"MMIDIDX\0\0" + struct.pack(
            "<QBQQ2i2q3q", 1, code, 2, 3, *lengths, 0, 100 * struct.calcsize(form), 0, 1, 2
        )
        (tmp_path / f"{name}.idx").write_bytes(index)
        (tmp_path / f"{name}.bin").write_bytes(struct.pack(f"<{len(tokens)}{form}", *tokens))
    expected = texts.tokenized(job)
    assert texts.tokenized(job, f"data.path={tmp_path}") == expected
    assert texts.tokenized(job, f"data.path={tmp_path}/a") == expected[:18]
    (tmp_path / "b.bin").write_bytes(b"\0" * 8)
    assert (
        "b.bin: truncated: b.idx promises 700 tokens" in harness.sluice("tokenize", job, f"data.path={tmp_path}").stderr
    )


def test_held_out_loss_tensorboard_and_the_summary(job, lines, tmp_path):
    out = tmp_path / "out"
    settings = [lines, *ONE_EPOCH, "parallel.pipeline=2", "parallel.data=2", "checkpoint.every=2"]
    result = harness.sluice("run", job, f"output={out}", *settings, "eval.fraction=0.4", "train.epochs=2")
    metrics = harness.metrics(out)
    assert ["eval_loss" in line for line in metrics] == [False, True, False, True]
    with torch.no_grad():
        expected = oracle.example_loss(oracle.load(out / "model"), EXAMPLES[14:]).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert metrics[-1]["eval_perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    assert f"eval loss {expected:.4f}  eval perplexity" in result.stdout
    assert "4 steps at" in result.stdout
    assert result.stdout.split("peak memory\n")[1].count("MiB") == 4

    # The same from files of their own, and after going back to step 2.
    for name, part in (("train", EXAMPLES[:14]), ("test", EXAMPLES[14:])):
        texts.write_lines(tmp_path / f"{name}.jsonl", part)
    settings += [
        f"data.path={tmp_path}/train.jsonl",
        f"eval.path={tmp_path}/test.jsonl",
        "eval.every=3",
        "train.steps=4",
    ]
    harness.train(job, tmp_path / "apart", *settings)
    (tmp_path / "apart/checkpoints/step-4").rename(tmp_path / "gone")
    apart = harness.train(job, tmp_path / "apart", *settings)
    assert [line.get("eval_loss") for line in apart] == [
        None,
        None,
        pytest.approx(expected, abs=0.1),
        metrics[-1]["eval_loss"],
    ]
    board = event_accumulator.EventAccumulator(str(tmp_path / "apart/tensorboard")).Reload()
    assert [(each.step, each.value) for each in board.Scalars("train/loss")] == [
        (line["step"], pytest.approx(line["loss"])) for line in apart
    ]
    assert [each.step for each in board.Scalars("eval/perplexity")] == [3, 4]


def test_the_reference_is_the_schemas():
    reference = harness.sluice("keys").stdout
    assert reference in pathlib.Path("docs/configuration.md").read_text()
    assert "| `lr` | `3e-04` |" in reference
    assert not any(row.endswith("|  |") for row in reference.splitlines())


def test_a_held_out_file_that_is_also_trained_on_is_named(job, tmp_path):
    (tmp_path / "data").mkdir()
    for name, part in (("train", EXAMPLES[:14]), ("test", EXAMPLES[14:])):
        texts.write_lines(tmp_path / f"data/{name}.jsonl", part)
    settings = [
        f"eval.path={tmp_path}/data/test.jsonl",
        "data.truncate=true",
        "train.steps=1",
        f"output={tmp_path}/out",
    ]
    for data in ("data/test.jsonl", "data/*.jsonl"):
        result = harness.sluice("run", job, f"data.path={tmp_path}/{data}", *settings)
        assert "test.jsonl is in both data.path and eval.path" in result.stderr
