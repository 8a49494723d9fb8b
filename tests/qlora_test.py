"""Weights in NF4 under a LoRA adapter, against `bitsandbytes` and `peft`."""

import json

import bitsandbytes.functional as bnb
import peft
import pytest
import safetensors.torch
import torch
import transformers

from tests import harness, oracle

# bitsandbytes would compile its operations.
torch.compiler.set_stance("force_eager")

LLAMA = oracle.LLAMA | {"hidden_size": 128, "intermediate_size": 192, "attention_bias": True}
GPT2 = harness.MODEL | {"n_embd": 128, "n_head": 4, "n_layer": 1}
# Its MLP is expanded in several slices.
WIDE = LLAMA | {"num_hidden_layers": 1, "intermediate_size": 64 * 520}
NF4 = ["model.quantize=nf4", "lora.rank=3"]
UNCHANGED = ["optimizer.lr=0", "train.steps=1", "lora.export=merged", "model.export_dtype=fp32"]


def rounded(folder):
    """The model with the weights that bitsandbytes makes of its blocks' projections."""
    model = oracle.load(folder).float()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) and name != "lm_head":
            weight = module.weight.data.T if isinstance(module, transformers.Conv1D) else module.weight.data
            weight.copy_(bnb.dequantize_4bit(*bnb.quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4")))
    return model


def load_in_4_bits(folder, **options):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    # On a processor with AVX512-BF16, bitsandbytes would otherwise compute in bf16.
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def with_adapter(base, folder):
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, settings).eval()
    model.save_pretrained(folder)
    return model


def check_same(folder, expected):
    torch.testing.assert_close(oracle.load(folder).state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("model", "dtype"), [(LLAMA, torch.bfloat16), (GPT2, torch.float32), (WIDE, torch.float16)])
def test_the_values_are_those_of_bitsandbytes(tmp_path, model, dtype):
    job = oracle.make_job(tmp_path, dtype, model=model)
    harness.train(job, tmp_path / "out", *NF4, *UNCHANGED, "checkpoint.every=1", "parallel.pipeline=2")
    check_same(tmp_path / "out/model", rounded(tmp_path / "gpt"))
    assert harness.sluice("export", tmp_path / "out", tmp_path / "again").returncode == 0
    assert harness.weights(tmp_path / "out") == (tmp_path / "again/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (LLAMA, ["parallel.pipeline=2", "schedule.kind=zbv", "schedule.recompute=true"]),
        (LLAMA, ["parallel.tensor=2"]),
        (GPT2, ["parallel.tensor=2"]),
        (WIDE, []),
    ],
)
def test_training_follows_peft(tmp_path, model, layout):
    job = oracle.make_job(tmp_path, model=model)
    expected = with_adapter(rounded(tmp_path / "gpt"), tmp_path / "adapter")
    settings = [*NF4, *layout, f"lora.path={tmp_path}/adapter"]
    gradients = oracle.our_gradients(job, tmp_path / "gradients", 2 if layout else 1, settings)
    for name, theirs in oracle.gradients_of(expected).items():
        if theirs is not None:
            ours = gradients[name.removeprefix("base_model.model.").replace(".default", "")]
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm(), name


def test_the_adapter_resumes_loads_in_peft_and_merges(tmp_path):
    job = oracle.make_job(tmp_path, model=LLAMA)
    settings = [*NF4, "optimizer.lr=0.01", "checkpoint.every=2"]
    harness.train(job, tmp_path / "out", *settings, "train.steps=2")
    refused = harness.sluice("run", job, *settings, "model.quantize=none")
    assert (refused.returncode, "on weights in NF4" in refused.stderr) == (2, True)
    harness.train(job, tmp_path / "out", *settings, "train.steps=3", "parallel.pipeline=2")
    harness.train(job, tmp_path / "merged", *settings, "train.steps=3", "lora.export=merged")
    next_loss = harness.train(job, tmp_path / "longer", *settings, "train.steps=4")[3]["loss"]
    adapted = peft.PeftModel.from_pretrained(load_in_4_bits(tmp_path / "gpt"), tmp_path / "out/model")
    for model in (adapted, oracle.load(tmp_path / "merged/model")):
        assert oracle.loss_of(model, oracle.TOKENS, 3, **oracle.SHAPE).item() == pytest.approx(next_loss, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LLAMA, {}),
        (
            LLAMA,
            {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp.up_proj"]},
        ),
        (GPT2, {"bnb_4bit_use_double_quant": True}),
    ],
)
def test_a_folder_that_bitsandbytes_has_quantized(tmp_path, model, options):
    job = oracle.make_job(tmp_path, model=model)
    theirs = load_in_4_bits(tmp_path / "gpt", **options)
    theirs.save_pretrained(tmp_path / "4bit", max_shard_size="40KB")
    expected = oracle.load(tmp_path / "gpt")
    for name, weight in theirs.named_parameters():
        if hasattr(weight, "quant_state"):
            values = bnb.dequantize_4bit(weight.data, weight.quant_state)
            expected.get_parameter(name).data.copy_(values.T if model is GPT2 else values)
    path = f"model.path={tmp_path}/4bit"
    [step] = harness.train(
        job, tmp_path / "out", path, "lora.rank=3", oracle.NO_DROPOUT, *UNCHANGED, "parallel.tensor=2"
    )
    assert step["loss"] == pytest.approx(oracle.loss_of(expected, oracle.TOKENS, 0, **oracle.SHAPE).item(), abs=1e-5)
    check_same(tmp_path / "out/model", expected)
    assert "set model.quantize to none" in harness.sluice("run", job, path).stderr
    harness.train(job, tmp_path / "full", path, "model.quantize=none", *UNCHANGED[:2])
    check_same(tmp_path / "full/model", expected)


def test_what_cannot_be_quantized_or_read_is_named(tmp_path):
    def refusal(*settings):
        result = harness.sluice("run", job, *settings)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
        return result.stderr

    job = oracle.make_job(tmp_path, model=LLAMA | {"intermediate_size": 100})
    assert "lora.rank is needed" in refusal(NF4[0])
    assert "down_proj has 100 inputs" in refusal(*NF4)

    (tmp_path / "other").mkdir()
    oracle.make_job(tmp_path / "other", model=LLAMA)
    load_in_4_bits(tmp_path / "other/gpt").save_pretrained(tmp_path / "gpt")
    tensors = safetensors.torch.load_file(tmp_path / "gpt/model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight.absmax"]
    safetensors.torch.save_file(tensors, tmp_path / "cut.safetensors")
    (tmp_path / "cut.safetensors").replace(tmp_path / "gpt/model.safetensors")
    assert "up_proj.weight.absmax is missing" in refusal(*NF4)
    config = json.loads((tmp_path / "gpt/config.json").read_text())
    config["quantization_config"]["bnb_4bit_quant_type"] = "fp4"
    (tmp_path / "gpt/config.json").write_text(json.dumps(config))
    assert "only bitsandbytes' NF4" in refusal(*NF4)
