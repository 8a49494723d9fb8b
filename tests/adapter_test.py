"""Adapters of the embedding and the head, going on from PEFT's adapters, and merging, all against `peft`."""

import json

import peft
import pytest
import safetensors.torch
import torch

from tests import harness, oracle

MODELS = {
    "tied": oracle.LLAMA | {"tie_word_embeddings": True, "pad_token_id": 3},
    "untied": oracle.LLAMA | {"tie_word_embeddings": False},
    "gpt2": harness.MODEL,
}
CASES = {
    "adapted": ("tied", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    "saved": ("tied", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    "one of each": ("untied", {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "wte", "lm_head"], "fan_in_fan_out": True}),
    "some layers": ("tied", {"target_modules": r".*\.1\..*(k|up)_proj", "use_rslora": True}),
}
SGD = [oracle.NO_DROPOUT, "optimizer.kind=sgd", "optimizer.lr=0.05", "train.steps=3"]
IDS = torch.tensor([oracle.TOKENS[:16]])


def make_adapter(folder, model, settings, size=0.1, dtype=torch.float32):
    """Returns a job, and a PEFT model with random matrices that is saved in folder/adapter."""
    job = oracle.make_job(folder, dtype, model=MODELS[model])
    adapted = peft.get_peft_model(oracle.load(folder / "gpt"), peft.LoraConfig(r=3, lora_alpha=5, **settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter")
    return job, adapted


def check_logits(ours, theirs):
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("adapted", ["parallel.pipeline=2", "schedule.kind=zero_bubble"]),
        ("adapted", ["parallel.tensor=2"]),
        ("saved", ["parallel.pipeline=2"]),
        ("one of each", ["parallel.data=2"]),
        ("gpt2", []),
        ("some layers", []),
    ],
)
def test_going_on_from_an_adapter_follows_peft_and_merges(tmp_path, case, layout):
    job, expected = make_adapter(tmp_path, *CASES[case])
    settings = [*SGD, *layout, f"lora.path={tmp_path}/adapter", "model.path=null"]
    metrics = harness.train(job, tmp_path / "out", *settings)
    oracle.check_metrics(
        metrics, *oracle.train(expected, oracle.TOKENS, [0.05] * 3, **oracle.SHAPE, kind=torch.optim.SGD)
    )
    check_logits(peft.PeftModel.from_pretrained(oracle.load(tmp_path / "gpt"), tmp_path / "out/model"), expected)

    assert harness.sluice("export", tmp_path / "out/model", tmp_path / "merged").returncode == 0
    check_logits(oracle.load(tmp_path / "merged"), expected)
    harness.train(job, tmp_path / "whole", *settings, "lora.export=merged", "checkpoint.every=3")
    assert harness.sluice("export", tmp_path / "whole", tmp_path / "again").returncode == 0
    assert harness.weights(tmp_path / "whole") == (tmp_path / "again/model.safetensors").read_bytes()
    assert harness.weights(tmp_path / "whole") == (tmp_path / "merged/model.safetensors").read_bytes()
    greedy = ["--tokenizer=bytes", "--temperature=0", "--max-tokens=8", "--prompt=12"]
    adapted, merged = (harness.sluice("generate", tmp_path / name, *greedy) for name in ("out/model", "merged"))
    assert (adapted.returncode, adapted.stdout) == (0, merged.stdout)


@pytest.mark.parametrize(
    "setting", ["lora.targets=[q_proj, embed_tokens, lm_head]", "lora.modules_to_save=[embed_tokens, lm_head]"]
)
def test_a_new_adapter_starts_as_the_model_and_learns_alike_on_every_depth(tmp_path, setting):
    job = oracle.make_job(tmp_path, model=MODELS["tied"])
    settings = ["lora.rank=2", setting, "optimizer.lr=1e-2", "train.precision=bf16"]
    metrics = harness.train(job, tmp_path / "one", *settings)
    first = oracle.loss_of(oracle.load(tmp_path / "gpt"), oracle.TOKENS, 0, **oracle.SHAPE).item()
    assert metrics[0]["loss"] == pytest.approx(first, abs=0.02)
    harness.train(job, tmp_path / "two", *settings, "parallel.pipeline=2", "train.steps=4", "checkpoint.every=4")
    harness.train(job, tmp_path / "two", *settings, "parallel.pipeline=3")
    one, two = (
        safetensors.torch.load_file(tmp_path / name / "model/adapter_model.safetensors") for name in ("one", "two")
    )
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    tables = [tensor for name, tensor in one.items() if "embed_tokens" in name or "lm_head" in name]
    assert len(tables) == (4 if "targets" in setting else 2)
    assert all(tensor.any() for tensor in tables)


def test_a_merge_that_rounds_the_change_away_is_reported(tmp_path):
    for name, size, warns in (("small", 1e-3, True), ("large", 0.3, False)):
        (tmp_path / name).mkdir()
        make_adapter(tmp_path / name, "tied", {"target_modules": ["q_proj"]}, size, torch.bfloat16)
        result = harness.sluice("export", tmp_path / name / "adapter", tmp_path / name / "merged")
        assert (result.returncode, "rounding the merged weights" in result.stderr) == (0, warns)
    assert harness.sluice("export", tmp_path / "small/adapter", tmp_path / "exact", "--dtype=fp32").stderr == ""


def test_adapters_that_cannot_be_used(tmp_path):
    job, _ = make_adapter(tmp_path, *CASES["adapted"])
    adapter = tmp_path / "adapter"

    def refusal(*arguments):
        result = harness.sluice(*arguments)
        assert result.returncode == 2, result.stderr
        return result.stderr

    assert f"sluice export {adapter} NEW_FOLDER" in refusal("run", job, f"model.path={adapter}")
    assert "lora.rank differs" in refusal("run", job, f"lora.path={adapter}", "lora.rank=4")
    assert "lora.targets differs" in refusal("run", job, f"lora.path={adapter}", "lora.targets=[q_proj]")
    assert "not the embedding or the head" in refusal("run", job, "lora.rank=2", "lora.modules_to_save=[q_proj]")
    (tmp_path / "gpt").rename(tmp_path / "moved")
    assert "the base model that" in refusal("export", adapter, tmp_path / "merged")
    assert harness.sluice("export", adapter, tmp_path / "merged", "--base", tmp_path / "moved").returncode == 0
    (tmp_path / "other").mkdir()
    oracle.make_job(tmp_path / "other", model=MODELS["tied"], initializer_range=0.5)
    assert "trained on another model" in refusal("export", adapter, tmp_path / "x", "--base", tmp_path / "other/gpt")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    assert "pissa" in refusal("run", job, f"lora.path={adapter}")
