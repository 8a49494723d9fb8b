"""Jobs with a config file whose model trains through `transformers`, and the driver's client."""

import json
import re
import subprocess
import sys

import peft
import pytest
import torch

import sluice
from tests import harness, oracle

SLUICE = [sys.executable, "-m", "sluice"]
# Its files have a tensor for each expert, and the model has one for all.
FLEX_OLMO = oracle.LLAMA | {
    "model_type": "flex_olmo",
    "pad_token_id": 0,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "intermediate_size": 48,
}
GEMMA = oracle.LLAMA | {"model_type": "gemma", "head_dim": 8, "attention_dropout": 0.1}
REMOTE = """import pathlib
import transformers

pathlib.Path({marker!r}).touch()


class Config(transformers.LlamaConfig):
    model_type = "lock"


class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def run(*arguments):
    command = [*SLUICE, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3 * harness.TIMEOUT, check=False)
    # peft imports bitsandbytes, which prints this on a processor with AVX512-BF16.
    result.stderr = re.sub(r"Failed to load CPU gemm_4bit_forward.*\n", "", result.stderr)
    return result


def train(job, output, *settings):
    result = run("run", job, f"output={output}", *settings)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return harness.metrics(output)


def test_a_model_without_native_code_follows_transformers_resumes_and_exports(tmp_path):
    job = oracle.make_job(tmp_path, model=FLEX_OLMO, shard_size="20KB")
    refusal = harness.sluice("run", job)
    assert (refusal.returncode, "command of the Python package" in refusal.stderr) == (2, True)
    train(job, tmp_path / "out", *oracle.ADAMW, "train.steps=5", "checkpoint.every=5")
    metrics = train(
        job, tmp_path / "out", *oracle.ADAMW, "parallel.pipeline=2", "schedule.kind=auto", "checkpoint.every=5"
    )
    model = oracle.load(tmp_path / "gpt")
    oracle.check_metrics(
        metrics, *oracle.train(model, oracle.TOKENS, [1e-3] * 10, **oracle.SHAPE, weight_decay=0.1, clip=0.5)
    )
    torch.testing.assert_close(oracle.load(tmp_path / "out/model").state_dict(), model.state_dict(), rtol=0, atol=1e-4)
    assert harness.sluice("export", tmp_path / "out", tmp_path / "again").returncode == 0
    assert (tmp_path / "again/model.safetensors").read_bytes() == harness.weights(tmp_path / "out")


def test_lora_in_bf16_exports_an_adapter_and_merges_it(tmp_path):
    job = oracle.make_job(tmp_path, model=GEMMA, dtype=torch.bfloat16)
    settings = ["lora.rank=4", "optimizer.lr=1e-2", "train.precision=bf16", "parallel.pipeline=2", "eval.fraction=0.1"]
    metrics = train(job, tmp_path / "out", *settings, "schedule.recompute=true", oracle.NO_DROPOUT)
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 0.05
    merging = run("export", tmp_path / "out/model", tmp_path / "merged", "--dtype=fp32")
    assert merging.returncode == 0, merging.stderr
    base = oracle.load(tmp_path / "gpt").float()
    before = oracle.loss_of(base, oracle.TOKENS, 0, **oracle.SHAPE).item()
    assert metrics[0]["loss"] == pytest.approx(before, abs=0.02)
    adapted = oracle.loss_of(
        peft.PeftModel.from_pretrained(base, tmp_path / "out/model"), oracle.TOKENS, 0, **oracle.SHAPE
    )
    assert adapted < before - 0.05
    assert oracle.loss_of(oracle.load(tmp_path / "merged"), oracle.TOKENS, 0, **oracle.SHAPE).item() == pytest.approx(
        adapted.item(), abs=1e-4
    )


def test_verify_and_a_built_in_model_through_transformers(tmp_path):
    job = oracle.make_job(tmp_path)
    settings = ["model.implementation=transformers", "parallel.pipeline=2", "lora.rank=2", "lora.modules_to_save=[wte]"]
    result = run("verify", job, *settings, "train.precision=bf16")
    assert (result.returncode, "33 of 33 gradients match" in result.stdout) == (0, True), result.stdout + result.stderr
    assert "command of the Python package" in harness.sluice("run", job, *settings).stderr


def test_code_in_a_models_folder_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    job = oracle.make_job(tmp_path, model=oracle.LLAMA)
    (tmp_path / "gpt/lock.py").write_text(REMOTE.format(marker=str(tmp_path / "ran")))
    config = json.loads((tmp_path / "gpt/config.json").read_text())
    config |= {"model_type": "lock", "auto_map": {"AutoConfig": "lock.Config", "AutoModelForCausalLM": "lock.Model"}}
    (tmp_path / "gpt/config.json").write_text(json.dumps(config))
    result = run("run", job)
    assert (result.returncode, "set model.trust_remote_code" in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "ran").exists()
    assert len(train(job, tmp_path / "out", "model.trust_remote_code=true", "model.init=random")) == 10
    assert (tmp_path / "ran").exists()
    assert (tmp_path / "out/model/lock.py").exists()


@pytest.mark.parametrize(("kind", "message"), [("bert", "is an encoder"), ("vit", "no causal"), ("weir", "is unknown")])
def test_other_kinds_of_model_are_refused(tmp_path, kind, message):
    from sluice.hf.family import CausalModel

    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(sluice.InputError, match=message):
        CausalModel(str(tmp_path), str(tmp_path), None, "fp32", False)


def test_the_driver_takes_and_returns_tensors(tmp_path):
    job = oracle.make_job(tmp_path)
    model = oracle.load(tmp_path / "gpt")
    rows = torch.tensor(oracle.TOKENS).unfold(0, 17, 16)[:7]
    inputs, targets = rows[:, :-1], rows[:, 1:]
    expected = oracle.gradients_of(model)
    command = [
        harness.SLUICE,
        "run",
        "--serve",
        job,
        f"output={tmp_path}/out",
        oracle.NO_DROPOUT,
        "parallel.pipeline=2",
    ]
    with harness.started(command) as process:
        driver = sluice.Driver(tmp_path / "out")
        name = "transformer.wte.weight"
        assert driver.parameters[name] == model.get_parameter(name).shape
        scores = model(inputs).logits.log_softmax(-1).gather(2, targets[..., None])[..., 0]
        torch.testing.assert_close(driver.forward(inputs, targets).output, scores)
        with pytest.raises(sluice.InputError, match="int64"):
            driver.forward_backward(inputs.float(), targets)
        driver.init_optimizer({"kind": "sgd", "lr": 0.5}, clip_norm=None)
        driver.save()
        assert driver.forward_backward(inputs, targets).loss == pytest.approx(-scores.mean().item(), rel=1e-5)
        torch.testing.assert_close(driver.gradient(name), expected[name])
        assert driver.step().step == driver.steps == 1
        torch.testing.assert_close(driver.parameter(name), model.get_parameter(name) - 0.5 * expected[name])
        driver.load(0)
        torch.testing.assert_close(driver.parameter(name), model.get_parameter(name))
        driver.finish()
        assert harness.finish(process) == (0, "")
