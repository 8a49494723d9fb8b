"""Gemma, Phi, Granite, scaled RoPE and the families with experts, against `transformers` and `peft`."""

import json

import bitsandbytes
import peft
import pytest
import safetensors.torch
import torch

from tests import harness, oracle, texts
from tests.families import configs

SCHEDULES = ["gpipe", "interleaved", "zero_bubble", "zbv", "v_half", "dualpipev"]
FAMILIES = [name for name in configs.ALL if not name.startswith(("yarn", "phi4"))]


@pytest.mark.parametrize(("family", "schedule"), list(zip(configs.ALL, SCHEDULES * 2, strict=True)))
def test_loss_and_every_gradient(tmp_path, family, schedule):
    job = configs.make_job(tmp_path, family)
    layouts = [(1, []), (2, [f"schedule.kind={schedule}"]), (3, []), (4, ["parallel.tensor=2", "schedule.kind=auto"])]
    for ranks, settings in layouts:
        oracle.check_gradients(job, tmp_path / "out", ranks, settings)
    settings = [*oracle.ADAMW, "checkpoint.every=5"]
    harness.train(job, tmp_path / "out", *settings, "train.steps=5", "parallel.tensor=2")
    metrics = harness.train(job, tmp_path / "out", *settings, "parallel.pipeline=2", "schedule.recompute=true")
    model = oracle.load(tmp_path / "gpt")
    oracle.check_metrics(
        metrics, *oracle.train(model, oracle.TOKENS, [1e-3] * 10, **oracle.SHAPE, weight_decay=0.1, clip=0.5)
    )
    with torch.no_grad():
        ours, theirs = (
            oracle.loss_of(each, oracle.TOKENS, 0, **oracle.SHAPE)
            for each in (oracle.load(tmp_path / "out/model"), model)
        )
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "phi3", "granite"])
def test_bf16_gradients(tmp_path, family):
    job = configs.make_job(tmp_path, family, dtype=torch.bfloat16)
    oracle.check_bf16_gradients(job, tmp_path / "out", [(1, []), (2, ["schedule.kind=zbv", "schedule.recompute=true"])])


def in_nf4(model):
    """Rounds the matrices that Sluice quantizes, in place."""
    for name, weight in model.named_parameters():
        if ".layers." in name and weight.dim() > 1 and not name.endswith(("gate.weight", "router.layer.weight")):
            rounded = bitsandbytes.functional.quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
            weight.data = bitsandbytes.functional.dequantize_4bit(*rounded)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_qlora_on_rows_without_padding_exports_and_generates(tmp_path, family):
    sizes = configs.FOR_NF4 | {key: 64 for key in configs.ALL[family] if key.endswith("_intermediate_size")}
    if family == "phi3":
        sizes |= {
            "rope_parameters": configs.LONGROPE | {"partial_rotary_factor": 0.25},
            "original_max_position_embeddings": 64,
        }
    job = configs.make_job(tmp_path, family, vocab_size=texts.VOCABULARY, **sizes)
    tokenizer = texts.save_tokenizer("gpt2", tmp_path / "gpt")
    rows = [oracle.TOKENS[20 * i : 20 * i + 4 + 5 * i % 13] for i in range(12)]
    examples = [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in rows]
    texts.write_lines(tmp_path / "examples.jsonl", examples)
    job.write_text(
        "model: {path: gpt, quantize: nf4}\ndata: {path: examples.jsonl, shuffle: false, cache: cache}\n"
        "train: {batch_size: 4, threads: 1, device: cpu}\nschedule: {kind: zbv, microbatches: 2}\n"
        "optimizer: {lr: 0.01}\nlora: {rank: 3}\n"
    )
    harness.train(job, tmp_path / "start", "train.steps=1", "optimizer.lr=0")
    layout = "parallel.expert=2" if family in configs.SPARSE else "parallel.pipeline=2"
    metrics = harness.train(job, tmp_path / "out", layout, "checkpoint.every=9")
    model = peft.PeftModel.from_pretrained(
        in_nf4(oracle.load(tmp_path / "gpt")), tmp_path / "start/model", is_trainable=True
    )
    assert [line["loss"] for line in metrics] == pytest.approx(
        oracle.train_on_examples(model, examples, 4, 0.01), abs=1e-4
    )

    prompt = tokenizer("The gate is", return_tensors="pt")
    adapted = peft.PeftModel.from_pretrained(oracle.load(tmp_path / "gpt"), tmp_path / "out/model")
    tokens = adapted.generate(**prompt, max_new_tokens=12, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    said = harness.sluice(
        "generate",
        tmp_path / "out",
        "The gate is",
        "--max-tokens=12",
        "--temperature=0",
        "parallel.pipeline=2",
        errors="replace",
    )
    assert (said.stdout, said.stderr) == (tokenizer.decode(tokens[0]).replace("\r", "\n") + "\n", "")

    harness.train(job, tmp_path / "out", layout, "lora.export=merged")
    with torch.no_grad():
        merged, trained = (oracle.example_loss(each, examples) for each in (oracle.load(tmp_path / "out/model"), model))
    assert merged == pytest.approx(trained, abs=1e-4)
    assert harness.sluice("export", tmp_path / "out", tmp_path / "again").returncode == 0
    assert (tmp_path / "again/model.safetensors").read_bytes() == harness.weights(tmp_path / "out")


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_files_with_stacked_experts(tmp_path, family):
    job = configs.make_job(tmp_path, family)
    harness.train(job, tmp_path / "separate", "train.steps=1")
    file = tmp_path / "gpt/model.safetensors"
    stacked = oracle.stack_experts(safetensors.torch.load(file.read_bytes()))
    safetensors.torch.save_file(stacked, file)
    harness.train(job, tmp_path / "stacked", "train.steps=1")
    assert harness.weights(tmp_path / "stacked") == harness.weights(tmp_path / "separate")
    name = "model.layers.1.mlp.experts.down_proj"
    safetensors.torch.save_file(stacked | {name: stacked[name].mT.contiguous()}, file)
    assert f"{name} has shape" in harness.sluice("run", job).stderr


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "gemma3",
            {
                "rope_parameters": None,
                "layer_types": None,
                "sliding_window_pattern": 2,
                "rope_theta": 900,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 4},
            },
        ),
        (
            "phi3",
            {
                "rope_parameters": None,
                "rope_theta": 100,
                "partial_rotary_factor": 0.5,
                "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
                "rope_scaling": {"type": "su", "short_factor": [1, 1.5], "long_factor": [2, 7]},
            },
        ),
        (
            "yarn",
            {
                "rope_parameters": None,
                "rope_theta": 100,
                "max_position_embeddings": 8,
                "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64},
            },
        ),
    ],
)
def test_configs_of_version_4(tmp_path, family, changes):
    job = configs.make_job(tmp_path, family)
    harness.train(job, tmp_path / "new", "train.steps=1")
    file = tmp_path / "gpt/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    harness.train(job, tmp_path / "old", "train.steps=1")
    assert harness.weights(tmp_path / "old") == harness.weights(tmp_path / "new")


def test_bad_settings_are_named(tmp_path):
    job = harness.write_job(tmp_path)
    mixtral = oracle.LLAMA | configs.SPARSE["mixtral"]
    for config, settings, message in [
        (mixtral | {"num_experts_per_tok": 6}, [], "num_experts_per_tok must be a whole number from 1 to 5"),
        (
            mixtral | {"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}},
            [],
            "short_factor must list 4 numbers",
        ),
        (mixtral | {"rope_scaling": {"rope_type": "yarn", "factor": "four"}}, [], "factor must be a number"),
        (
            oracle.LLAMA | configs.DENSE["gemma3"] | {"attn_logit_softcapping": 5},
            [],
            "attn_logit_softcapping = 5 is not",
        ),
        (mixtral, ["parallel.expert=6"], "is 6, but a layer has only 5 experts"),
        (mixtral, ["parallel.expert=2", "parallel.data=3"], "does not divide parallel.data (3)"),
        (mixtral, ["lora.rank=2", "lora.targets=[w1]"], "outside the routed experts"),
        (mixtral | {"hidden_size": 64}, ["lora.rank=2", "model.quantize=nf4"], "experts.0.w2 has 41 inputs"),
        (oracle.LLAMA, ["parallel.expert=2"], "parallel.expert is for a model with experts"),
        (oracle.LLAMA, ["train.router_loss=0.1"], "train.router_loss is for a model with experts"),
    ]:
        (tmp_path / "gpt/config.json").write_text(json.dumps(config))
        result = harness.sluice("run", job, *settings)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
