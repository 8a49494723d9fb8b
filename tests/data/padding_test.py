"""Microbatches without padding, against `transformers` on each example by itself."""

import json
import random

import peft
import pytest
import torch

from tests import harness, oracle, texts

_dice = random.Random(2)
EXAMPLES = [{"input_ids": _dice.choices(range(101), k=_dice.choice([2, 3, 5, 12, 30]))} for _ in range(28)]
for _example in EXAMPLES:
    _example["labels"] = [-100 if _dice.random() < 0.3 else token for token in _example["input_ids"][:-1]] + [7]
SLIDING = oracle.LLAMA | {"model_type": "mistral", "sliding_window": 4}


def make_job(folder, model):
    job = oracle.make_job(folder, model=model)
    texts.write_lines(folder / "examples.jsonl", EXAMPLES)
    job.write_text(
        "model: {path: gpt, dropout: 0}\ndata: {path: examples.jsonl, shuffle: false, cache: cache}\n"
        "schedule: {kind: 1f1b}\ntrain: {batch_size: 14, threads: 1, device: cpu}\n"
    )
    return job


@pytest.mark.parametrize(
    ("model", "lora", "ranks", "settings"),
    [
        (harness.MODEL, False, 2, ["schedule.microbatches=3"]),
        (SLIDING, False, 2, ["schedule.microbatches=2", "parallel.tensor=2"]),
        (SLIDING, True, 4, ["schedule.microbatch_tokens=45", "parallel.data=2", "schedule.recompute=true"]),
    ],
)
def test_a_row_gives_each_examples_own_gradient(tmp_path, model, lora, ranks, settings):
    job = make_job(tmp_path, model)
    reference = oracle.load(tmp_path / "gpt")
    if lora:
        config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
        reference = peft.get_peft_model(reference, config).eval()
        reference.save_pretrained(tmp_path / "adapter")
        settings = [*settings, f"lora.path={tmp_path}/adapter"]
    counts = [sum(label != -100 for label in each["labels"][1:]) for each in EXAMPLES[:14]]
    for example, count in zip(EXAMPLES, counts, strict=False):
        (oracle.example_loss(reference, [example]) * count / sum(counts)).backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad
        for name, parameter in reference.named_parameters()
        if parameter.requires_grad
    }
    torch.testing.assert_close(
        oracle.our_gradients(job, tmp_path / "out", ranks, settings), expected, rtol=1e-4, atol=1e-6
    )


def test_it_is_the_default_and_the_same_on_every_depth_and_across_a_resume(tmp_path):
    job = make_job(tmp_path, SLIDING)

    def train(name, *settings):
        harness.train(job, tmp_path / name, "schedule.microbatch_tokens=64", "checkpoint.every=1", *settings)
        return harness.weights(tmp_path / name)

    expected = train("none", "data.padding=none")
    assert (
        train("default", "parallel.pipeline=3", "schedule.kind=auto")
        == expected
        != train("padded", "data.padding=longest")
    )
    harness.train(tmp_path / "none/config.yaml", tmp_path / "again")
    train("resumed", "train.steps=1")
    assert train("resumed") == expected == harness.weights(tmp_path / "again")
    losses = [[line["loss"] for line in harness.metrics(tmp_path / name)] for name in ("none", "padded")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert (
        json.loads(next((tmp_path / "none").glob("checkpoints/*/files/trainer.json")).read_text())["default_padding"]
        == "none"
    )


def test_settings_that_cannot_work_are_refused(tmp_path):
    job = make_job(tmp_path, SLIDING)
    for settings, message in [
        (["schedule.microbatch_tokens=20"], "one sample may have 30 tokens"),
        (["schedule.microbatch_tokens=64", "schedule.microbatches=2"], "cannot be used with schedule.microbatches"),
        (["model.name=stalling", "model.path=null", "model.dropout=null", "data.padding=none"], "does not declare"),
    ]:
        result = harness.sluice("run", job, *settings, program=harness.REGISTERED)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
