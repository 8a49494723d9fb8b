"""DPO from a config, against TRL's trainer."""

import csv
import json
import math
import shutil
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import trl

from benchmarks import trl_peer
from tests import harness, oracle, texts
from tests.post_training import jobs

LINES = [line for line in texts.PROSE.splitlines() if len(line) > 40]
# Plain SGD at this rate, so that a step's change of the weights gives its gradients.
RATE = 0.02
SPREAD = ["parallel.pipeline=2", "parallel.data=2", "schedule.kind=zbv"]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def plain_pairs(count=15):
    return [
        {
            "prompt": LINES[i][: 9 + i],
            "chosen": " " + LINES[i + 20][: 30 - i],
            "rejected": " " + LINES[i + 40][: 3 + 2 * i],
        }
        for i in range(count)
    ]


def as_chat(pair):
    return {
        "prompt": [user(pair["prompt"])],
        "chosen": [assistant(pair["chosen"])],
        "rejected": [assistant(pair["rejected"])],
    }


def implicit(pair):
    return {side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")}


def make_job(folder, pairs, family="mistral"):
    job, tokenizer = jobs.with_tokenizer(folder, family)
    tokenizer.pad_token = tokenizer.eos_token
    texts.write_lines(folder / "pairs.jsonl", pairs)
    job.write_text(
        "model: {path: gpt}\ndata: {path: pairs.jsonl, shuffle: false, cache: cache}\ndpo: {beta: 0.2}\n"
        "train: {objective: dpo, batch_size: 5, threads: 1, device: cpu}\nschedule: {kind: 1f1b, microbatches: 2}\n"
        f"optimizer: {{kind: sgd, lr: {RATE}, clip_norm: 0}}\n"
    )
    return job, tokenizer


def weights_at(output, step):
    assert harness.sluice("export", output / f"checkpoints/step-{step}", output / f"export-{step}").returncode == 0
    return safetensors.torch.load_file(next((output / f"export-{step}").glob("*.safetensors")))


@pytest.mark.parametrize(
    ("family", "shape", "lora", "settings"),
    [
        ("gpt2", dict, False, SPREAD),
        ("mistral", as_chat, True, [*SPREAD, "data.padding=longest"]),
        ("gemma2", implicit, False, ["parallel.tensor=2"]),
    ],
    ids=["text in full", "chats from an adapter", "an implicit prompt"],
)
def test_losses_metrics_and_every_gradient_follow_trl(tmp_path, family, shape, lora, settings):
    pairs = list(map(shape, plain_pairs()))
    job, tokenizer = make_job(tmp_path, pairs, family)
    model = oracle.load(tmp_path / "gpt")
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
        )
        model.save_pretrained(tmp_path / "start")
        settings = [*settings, f"lora.path={tmp_path}/start"]
    ours = harness.train(job, tmp_path / "out", *settings, "checkpoint.every=1")
    checked = []

    def check_gradients():
        """Then makes TRL's update end at our weights, so that rounding does not add up from step to step."""
        checked.append(after := weights_at(tmp_path / "out", len(checked) + 1))
        trained = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
        assert after.keys() == trained.keys()
        for name, parameter in trained.items():
            gradient = (parameter.detach() - after[name]) / RATE
            # The second term is the rounding of the weights, from whose change our gradient is read.
            allowed = 1e-4 * parameter.grad.abs().max() + 2**-23 * after[name].abs().max() / RATE
            assert (gradient - parameter.grad).abs().max() <= allowed, (len(checked), name)
            parameter.grad.copy_(gradient)

    options = {"per_device_train_batch_size": 5, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "beta": 0.2}
    theirs = trl_peer.train(model, tokenizer, pairs, check_gradients, **options)
    assert len(checked) == 3
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], abs=2e-5)
    assert abs(ours[-1]["loss"] - ours[0]["loss"]) > 0.005
    # At the first step every margin is zero, up to rounding.
    for line, log in list(zip(ours, theirs, strict=True))[1:]:
        expected = {"reward_margin": log["rewards/margins"], "reward_accuracy": log["rewards/accuracies"]}
        assert line["metrics"] == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("family", "more"),
    [("gpt2", ["train.precision=bf16"]), ("qwen3_moe", ["lora.rank=2", "parallel.expert=2", "train.router_loss=0.1"])],
)
def test_the_same_bits_on_every_layout_and_across_a_resume(tmp_path, family, more):
    job, _ = make_job(tmp_path, plain_pairs(), family)
    common = [
        *more,
        "data.shuffle=true",
        "eval.fraction=0.2",
        "eval.every=2",
        "optimizer.kind=adamw",
        "parallel.data=2",
    ]

    def result(output, computes, *settings):
        run = harness.sluice("run", job, f"output={tmp_path / output}", *common, *settings)
        assert (run.returncode, "Computing the reference" in run.stdout) == (0, computes), run.stderr
        lines = harness.metrics(tmp_path / output)
        keys = ["loss", "eval_loss", "eval_reward_margin", "eval_reward_accuracy"]
        return [[line.get(key) for key in keys] for line in lines], next(
            (tmp_path / output / "model").glob("*.safetensors")
        ).read_bytes()

    whole = result("whole", True, "train.steps=4")
    assert None not in whole[0][-1]
    assert result("spread", True, "train.steps=4", *SPREAD, "schedule.recompute=true") == whole
    result("resumed", True, "train.steps=2", "checkpoint.every=2")
    assert result("resumed", False, "train.steps=4", "parallel.pipeline=2") == whole


def test_the_example_learns_to_prefer_the_chosen_answers(tmp_path):
    jobs.with_tokenizer(tmp_path, "mistral")
    settings = [f"model.path={tmp_path}/gpt", f"data.cache={tmp_path}/cache", "data.sequence_length=256"]
    lines = harness.train("examples/dpo.yaml", tmp_path / "out", *settings, "train.epochs=4", "optimizer.lr=1e-3")
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-2)
    assert lines[-1]["loss"] < 0.5 * lines[0]["loss"]


def test_pairs_that_a_resumed_job_meets_anew_get_the_initial_reference(tmp_path):
    job, _ = make_job(tmp_path, plain_pairs(10))
    held_out = f"eval.path={texts.write_lines(tmp_path / 'held.jsonl', plain_pairs()[10:])}"
    whole = harness.train(job, tmp_path / "whole", held_out, "data.sequence_length=60")
    harness.train(job, tmp_path / "out", "train.steps=1", "checkpoint.every=1", "data.sequence_length=60")
    assert (
        harness.train(job, tmp_path / "out", held_out, "data.sequence_length=60")[-1]["eval_loss"]
        == whole[-1]["eval_loss"]
    )


def test_a_job_that_is_stopped_before_its_first_step_keeps_the_reference_so_far(tmp_path):
    job, _ = make_job(tmp_path, plain_pairs())
    whole = harness.train(job, tmp_path / "whole")
    for done in (5, 10):
        assert (
            "stopped by the time limit"
            in harness.sluice("run", job, f"output={tmp_path}/out", "train.time_limit=1ms").stderr
        )
        assert (tmp_path / "out/checkpoints/step-0/files/reference_log_probabilities.bin").stat().st_size == 24 * done
    assert [line["loss"] for line in harness.train(job, tmp_path / "out")] == [line["loss"] for line in whole]


def test_a_model_that_trains_through_transformers_and_verify(tmp_path):
    job, _ = make_job(tmp_path, plain_pairs())
    assert harness.sluice("verify", job, "parallel.pipeline=2").returncode == 0
    assert harness.sluice("plan", job, "--devices=2xrtx4090").returncode == 0
    (tmp_path / "p.txt").write_text("The gate is")
    settings = [f"eval.prompts={tmp_path}/p.txt", "eval.max_tokens=5", "parallel.pipeline=2"]
    native = harness.train(job, tmp_path / "native", *settings)
    command = [
        sys.executable,
        "-m",
        "sluice",
        "run",
        job,
        f"output={tmp_path}/out",
        "model.implementation=transformers",
        *settings,
    ]
    subprocess.run(command, check=True, timeout=3 * harness.TIMEOUT)
    assert [line["loss"] for line in harness.metrics(tmp_path / "out")] == pytest.approx(
        [line["loss"] for line in native], abs=2e-5
    )
    assert (tmp_path / "out/samples.jsonl").read_text() == (tmp_path / "native/samples.jsonl").read_text() != ""


def test_every_spelling_of_a_pair_gives_trls_tokens(tmp_path):
    [pair] = plain_pairs(1)
    chat = as_chat(pair)
    job, tokenizer = make_job(tmp_path, [pair])

    def tokens(record, *settings):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        texts.write_lines(tmp_path / "pairs.jsonl", [record])
        return texts.tokenized(job, *settings)

    def of_trl(record):
        config = trl.DPOConfig(output_dir=str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to="none")
        model = oracle.load(tmp_path / "gpt")
        data = trl_peer.datasets.Dataset.from_list([record])
        ids = trl.DPOTrainer(
            model, model.__class__(model.config), config, train_dataset=data, processing_class=tokenizer
        ).train_dataset[0]
        return {key: ids[key] for key in ("prompt_ids", "chosen_ids", "rejected_ids")}

    turns = {side: [user("Hi"), assistant("Hello"), *chat["prompt"], *chat[side]] for side in ("chosen", "rejected")}
    accents = {"chosen": "The café is open", "rejected": "The cafè is shut"}
    for record in (
        pair,
        implicit(pair),
        accents,
        chat,
        implicit(chat),
        turns,
        pair | {"prompt": "The ga", "chosen": "te"},
    ):
        ids = of_trl(record)
        expected = [
            {"input_ids": ids["prompt_ids"] + ids[side], "labels": [-100] * len(ids["prompt_ids"]) + ids[side]}
            for side in ("chosen_ids", "rejected_ids")
        ]
        assert tokens(record) == tokens(ids) == expected, record

    expected = tokens(chat)
    shared_gpt = {side: {"from": "gpt", "value": pair[side]} for side in ("chosen", "rejected")}
    for record in (
        implicit(chat) | {"prompt": pair["prompt"], "chosen_rating": 5, "score_rejected": 1},
        chat | {"prompt": pair["prompt"]},
        pair | {"prompt": chat["prompt"]},
        shared_gpt | {"conversations": [{"from": "human", "value": pair["prompt"]}]},
        {"instruction": pair["prompt"], "Chosen": pair["chosen"], "REJECTED": pair["rejected"]},
    ):
        assert tokens(record) == expected, record
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows(
            [["My pairs"], ["Q", "good", "bad"], list(map(json.dumps, chat.values()))]
        )
    assert (
        tokens(pair, f"data.path={tmp_path}/pairs.csv", "data.columns={prompt: q, chosen: good, rejected: bad}")
        == expected
    )


def test_an_overlong_pair_is_dropped_whole(tmp_path):
    pairs = plain_pairs(3)
    job, _ = make_job(tmp_path, pairs)
    expected = texts.tokenized(job)
    texts.write_lines(tmp_path / "pairs.jsonl", [pairs[0], pairs[0] | {"rejected": " gate" * 99}, *pairs[1:]])
    assert "pairs.jsonl:2: has" in harness.sluice("tokenize", job, "data.sequence_length=60").stderr
    assert texts.tokenized(job, "data.sequence_length=60", "data.drop_overlong=true") == expected


@pytest.mark.parametrize(
    ("record", "setting", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "train.seed=1", "pairs.jsonl:1: a pair needs chosen and rejected"),
        (
            {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": []},
            "train.seed=1",
            "the rejected answer has no tokens",
        ),
        (
            {"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]},
            "train.seed=1",
            "the same prompt",
        ),
        (None, "train.objective=sft", "dpo.beta needs train.objective"),
        (None, "model.dropout=0.1", "cannot be used with train.objective"),
        (None, "data.pack=true", "cannot be used with train.objective"),
        (None, "--serve", "cannot be dpo with --serve"),
    ],
)
def test_refusals(tmp_path, record, setting, message):
    job, _ = make_job(tmp_path, [record] if record else plain_pairs(1))
    result = harness.sluice("run", job, f"output={tmp_path}/out", setting)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
