"""The Llama family, LoRA and mixed precision, against `transformers` and `peft`."""

import json
import os
import shutil

import peft
import pytest
import safetensors.torch
import torch

from tests import harness, oracle, texts

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama2": {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "llama3": {
        "rope_parameters": LLAMA3 | {"rope_theta": 500.0},
        "head_dim": 12,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "smollm2": {"tie_word_embeddings": True, "pad_token_id": oracle.TOKENS[3], "rms_norm_eps": 1e-2},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 6, "tie_word_embeddings": True},
}
SCHEDULES = ["gpipe", "interleaved", "zero_bubble", "zbv", "v_half", "dualpipev"]


def make_job(folder, family, **options):
    return oracle.make_job(
        folder, model=oracle.LLAMA | FAMILIES[family] if family in FAMILIES else harness.MODEL, **options
    )


def change_config(job, **changes):
    file = job.parent / "gpt/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("family", "schedule"), list(zip(FAMILIES, SCHEDULES, strict=True)))
def test_loss_and_every_gradient(tmp_path, family, schedule):
    job = make_job(tmp_path, family)
    for ranks, settings in [
        (1, []),
        (2, [f"schedule.kind={schedule}"]),
        (4, []),
        (4, ["parallel.tensor=2", "schedule.kind=auto"]),
    ]:
        oracle.check_gradients(job, tmp_path / "out", ranks, settings)
    metrics = harness.train(job, tmp_path / "out", *oracle.ADAMW, "parallel.pipeline=2", "schedule.recompute=true")
    oracle.check_metrics(metrics, *oracle.train_with_adamw(job))
    assert type(oracle.load(tmp_path / "out/model")) is type(oracle.load(tmp_path / "gpt"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_schedule_gives_the_same_bits(tmp_path, precision):
    job = make_job(tmp_path, "qwen3", attention_dropout=0.1)
    settings = ["train.steps=3", f"train.precision={precision}"]
    harness.train(job, tmp_path / "alone", *settings)
    for kind in SCHEDULES if precision == "fp32" else ["zbv"]:
        harness.train(job, tmp_path / kind, *settings, "parallel.pipeline=2", f"schedule.kind={kind}")
        assert harness.weights(tmp_path / kind) == harness.weights(tmp_path / "alone"), kind


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_version_4_config_with_narrow_linked_shards(tmp_path, dtype):
    job = make_job(tmp_path, "llama3", dtype=dtype, shard_size="10KB")
    expected = oracle.loss_of(oracle.load(tmp_path / "gpt").float(), oracle.TOKENS, 0, **oracle.SHAPE).item()
    change_config(job, rope_parameters=None, rope_theta=500, rope_scaling=LLAMA3, pretraining_tp=1)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list((tmp_path / "gpt").iterdir())):
        file.rename(tmp_path / f"blobs/{number}")
        file.symlink_to(f"../blobs/{number}")
    assert harness.train(job, tmp_path / "out", "train.steps=1")[0]["loss"] == pytest.approx(expected, abs=1e-5)
    assert oracle.load(tmp_path / "out/model").dtype == dtype
    assert (tmp_path / "out/model/generation_config.json").is_file()


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    job = make_job(tmp_path, "qwen2")
    good = (tmp_path / "gpt/config.json").read_text()
    for name, change in {
        "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 4}},
        "hidden_act": {"hidden_act": "gelu"},
        "partial_rotary_factor": {"partial_rotary_factor": 0.5},
        "quantization_config": {"quantization_config": {"bits": 4}},
        "linear_attention": {"layer_types": ["linear_attention", "full_attention"]},
        "mlp_bias": {"mlp_bias": True},
        "tie_word_embeddings": {"tie_word_embeddings": True},
        "num_key_value_heads": {"num_key_value_heads": 3},
        "deepseek_v3": {"model_type": "deepseek_v3"},
    }.items():
        (tmp_path / "gpt/config.json").write_text(json.dumps(json.loads(good) | change))
        result = harness.sluice("run", job)
        assert (result.returncode, name in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(("family", "targets"), [("qwen2", []), ("gpt2", ["lora.targets=[c_attn, mlp.c_proj]"])])
def test_lora_follows_peft_and_exports_both_ways(tmp_path, family, targets):
    job = make_job(tmp_path, family)
    settings = [
        oracle.NO_DROPOUT,
        "lora.rank=3",
        "lora.alpha=5",
        *targets,
        "parallel.pipeline=2",
        "parallel.tensor=2",
        "schedule.kind=zbv",
    ]

    def adapted(folder):
        return peft.PeftModel.from_pretrained(oracle.load(tmp_path / "gpt"), folder, is_trainable=True).eval()

    harness.train(job, tmp_path / "start", *settings, "train.steps=1", "optimizer.lr=0")
    settings += ["optimizer.kind=sgd", "optimizer.lr=0.5", "optimizer.momentum=0.9", "checkpoint.every=9"]
    out = tmp_path / "out"
    harness.train(job, out, *settings, "train.steps=4")
    metrics = harness.train(job, out, *settings, "parallel.tensor=1")
    model = adapted(tmp_path / "start/model")
    oracle.check_metrics(
        metrics, *oracle.train(model, oracle.TOKENS, [0.5] * 10, **oracle.SHAPE, kind=torch.optim.SGD, momentum=0.9)
    )
    torch.testing.assert_close(adapted(out / "model").state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    stored = [name for shard in out.glob("checkpoints/step-10/rank-*") for name in safetensors.torch.load_file(shard)]
    assert stored
    assert all(".lora_" in name for name in stored)

    assert harness.sluice("export", out, tmp_path / "merged", "--lora=merged").returncode == 0
    torch.testing.assert_close(
        oracle.load(tmp_path / "merged").state_dict(), model.merge_and_unload().state_dict(), rtol=1e-4, atol=1e-5
    )
    harness.train(job, out, *settings, "lora.export=merged")
    assert harness.weights(out) == (tmp_path / "merged/model.safetensors").read_bytes()

    assert (
        "has qproj, which is not a linear layer"
        in harness.sluice("run", job, "lora.rank=1", "lora.targets=[qproj]").stderr
    )
    shutil.copy(tmp_path / "merged/model.safetensors", tmp_path / "gpt")
    assert "no longer holds the weights" in harness.sluice("export", out, tmp_path / "again", "--lora=merged").stderr


@pytest.mark.parametrize("family", ["smollm2", "gpt2"])
def test_mixed_precision_follows_fp32(tmp_path, family):
    job = make_job(tmp_path, family, vocab_size=256)
    (tmp_path / "prose.txt").write_text(texts.PROSE)
    settings = [f"data.path={tmp_path}/prose.txt", "data.tokenizer=bytes", "train.steps=200", "optimizer.lr=1e-3"]
    settings += [oracle.NO_DROPOUT, "parallel.pipeline=2", "schedule.kind=zbv", "schedule.microbatches=2"]
    curves = {
        precision: [
            line["loss"] for line in harness.train(job, tmp_path / precision, *settings, f"train.precision={precision}")
        ]
        for precision in ("fp32", "BF16", "fp16")
    }
    assert curves["fp32"][-1] < curves["fp32"][0] / 2
    for precision in ("BF16", "fp16"):
        print(precision, max(abs(a / b - 1) for a, b in zip(curves[precision], curves["fp32"], strict=True)))
        assert curves[precision] == pytest.approx(curves["fp32"], rel=0.02)
        assert curves[precision] != pytest.approx(curves["fp32"], rel=1e-5)
    # The master weights have more bits than the products.
    table = next(iter(oracle.load(tmp_path / "BF16/model").parameters()))
    assert not table.equal(table.bfloat16().float())


@pytest.mark.parametrize("family", ["llama3", "qwen3", "gpt2"])
def test_bf16_gradients(tmp_path, family):
    job = make_job(tmp_path, family, dtype=torch.bfloat16)
    layouts = [(1, []), (2, ["schedule.kind=zbv"]), (3, ["schedule.kind=gpipe", "schedule.recompute=true"])]
    oracle.check_bf16_gradients(job, tmp_path / "out", layouts)
    oracle.check_bf16_gradients(job, tmp_path / "out", [(2, ["parallel.tensor=2", "train.fp32_residual=true"])])


def test_a_bf16_job_resumes_to_the_bit_on_another_layout(tmp_path):
    job = make_job(tmp_path, "qwen2")
    settings = ["train.precision=bf16", "parallel.data=2", "checkpoint.every=9"]
    harness.train(job, tmp_path / "whole", *settings, "train.steps=4")
    harness.train(job, tmp_path / "out", *settings, "train.steps=2", "optimizer.shard=true")
    harness.train(job, tmp_path / "out", *settings, "train.steps=4", "parallel.pipeline=2")
    assert harness.weights(tmp_path / "out") == harness.weights(tmp_path / "whole")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_merged_adapter_keeps_the_bits_that_training_rounded_off_its_base(tmp_path, precision):
    job = make_job(tmp_path, "qwen2")
    settings = ["lora.rank=2", "lora.export=merged", "lora.dropout=0.1", "checkpoint.every=9", "train.steps=3"]
    harness.train(job, tmp_path / "out", f"train.precision={precision}", *settings)
    assert harness.sluice("export", tmp_path / "out", tmp_path / "from files").returncode == 0
    merged, expected, base = (oracle.load(tmp_path / name).state_dict() for name in ("out/model", "from files", "gpt"))
    torch.testing.assert_close(merged, expected, rtol=0, atol=0)
    assert [name for name in base if not merged[name].equal(base[name])] == [
        name for name in base if "proj.weight" in name
    ]


def test_bench_kernels():
    result = harness.sluice("bench", "kernels", "--tokens=8", "--precision=BF16", "--device=cpu", "--json")
    rows = {row["case"]: row for row in map(json.loads, result.stdout.splitlines())}
    assert (result.returncode, result.stderr) == (0, "")
    assert 0 < rows["SwiGLU"]["error"] <= 1
    assert min(rows["AdamW"]["microseconds"], rows["AdamW"]["reference_microseconds"]) > 0
    assert harness.sluice("bench", "kernels", "--precision=fp8").returncode == 2


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gpt2"])
def test_generate(tmp_path, family):
    job = make_job(tmp_path, family, vocab_size=texts.VOCABULARY)
    tokenizer = texts.save_tokenizer("gpt2", tmp_path / "gpt")
    harness.train(job, tmp_path / "out", "lora.rank=2", "optimizer.lr=0.1")
    base = oracle.load(tmp_path / "gpt")
    prompt = tokenizer("The gate is", return_tensors="pt")

    def ours(*arguments):
        result = harness.sluice("generate", *arguments, "--prompt=The gate is", "--max-tokens=12", errors="replace")
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def theirs(model):
        tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False, eos_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(tokens[0]).replace("\r", "\n") + "\n"

    plain = ours(tmp_path / "gpt", "--temperature=0")
    assert plain == theirs(base) == ours(tmp_path / "gpt", "--top-p=0")
    assert plain != ours(job, "--temperature=0") == theirs(peft.PeftModel.from_pretrained(base, tmp_path / "out/model"))
    assert ours(tmp_path / "out") == ours(tmp_path / "out") != ours(tmp_path / "out", "--seed=2")
    assert ours(tmp_path / "gpt", "--temperature=0", "parallel.pipeline=3") == plain
    assert ours(job, "--seed=2", "parallel.pipeline=2") == ours(job, "--seed=2")
    assert ours(job, "train.precision=bf16").startswith("The gate is")
    for setting, message in {"parallel.bucket_size=2": "does not apply", "parallel.pipeline=99": "more stages"}.items():
        result = harness.sluice("generate", job, "The gate is", setting)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_cpp_program_fine_tunes_and_generates_as_the_commands_do(tmp_path):
    job = make_job(tmp_path, "qwen3", vocab_size=texts.VOCABULARY)
    texts.save_tokenizer("gpt2", tmp_path / "gpt")
    (tmp_path / "lines.jsonl").write_text("".join(f'{{"text": "The gate is {n} feet wide"}}\n' for n in range(7)))
    command = [os.path.abspath("examples/lora"), "gpt", "lines.jsonl", "The gate is"]
    with (
        (tmp_path / "printed").open("w") as printed,
        harness.workers(command, 2, cwd=tmp_path, stdout=printed) as processes,
    ):
        assert [harness.finish(process) for process in processes] == [(0, "")] * 2
    settings = [f"data.path={tmp_path}/lines.jsonl", "data.sequence_length=null", "lora.rank=4", "optimizer.lr=0.01"]
    harness.train(job, tmp_path / "out", *settings, "train.batch_size=2")
    adapter = "adapter_model.safetensors"
    assert (tmp_path / "adapter" / adapter).read_bytes() == (tmp_path / "out/model" / adapter).read_bytes()
    greedy = ["The gate is", "--temperature=0", "--max-tokens=8"]
    expected = harness.sluice("generate", tmp_path / "adapter", *greedy, errors="replace").stdout
    assert f"The gate is{(tmp_path / 'printed').read_text(errors='replace')}\n" == expected


def test_verify_turns_off_an_adapters_dropout_too(tmp_path):
    result = harness.sluice(
        "verify", make_job(tmp_path, "qwen2"), "parallel.tensor=2", "lora.rank=3", "lora.dropout=0.5"
    )
    assert result.returncode == 0, result.stdout + result.stderr
