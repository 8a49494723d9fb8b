"""Whole jobs in bf16 through the CUDA kernels on the double, against `transformers`, `peft` and compiled PyTorch."""

import json
import math

import peft
import pytest
import torch
import transformers

from tests import harness, oracle, texts
from tests.families import configs, kills

WORKER = "tests/fake_gpu/worker"
# Its heads suit flash attention.
QWEN = oracle.LLAMA | {"model_type": "qwen3", "head_dim": 8, "attention_bias": True, "tie_word_embeddings": True}


def train(job, output, *settings, ranks=2):
    oracle.run_workers([WORKER, "train"], job, output, ranks, ["train.precision=bf16", *settings])
    return harness.metrics(output)


@pytest.mark.parametrize("model", [QWEN, harness.MODEL], ids=["qwen3", "gpt2"])
def test_gradients(tmp_path, model):
    job = oracle.make_job(tmp_path, dtype=torch.bfloat16, model=model)
    oracle.check_bf16_gradients(job, tmp_path / "out", [(1, []), (2, ["schedule.kind=zbv"])], [WORKER, "gradients"])


@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_other_families(tmp_path, family):
    job = configs.make_job(tmp_path, family, dtype=torch.bfloat16)
    oracle.check_bf16_gradients(job, tmp_path / "out", [(2, ["schedule.kind=zbv"])], [WORKER, "gradients"])


def test_experts_through_the_all_to_all(tmp_path):
    job = configs.make_job(tmp_path, "qwen3_moe")
    settings = ["parallel.expert=2", "schedule.kind=zbv", "schedule.recompute=true"]
    ours = oracle.our_gradients(job, tmp_path / "out", 4, settings, [WORKER, "gradients"])
    torch.testing.assert_close(ours, oracle.gradients_of(oracle.load(tmp_path / "gpt")), rtol=1e-4, atol=1e-6)


def test_dpo_and_samples_follow_the_cpu(tmp_path):
    job = oracle.make_job(tmp_path, dtype=torch.bfloat16, model=QWEN, vocab_size=256)
    pairs = [{"prompt": line[:9], "chosen": line[9:20], "rejected": "No."} for line in texts.PROSE.splitlines()[:4]]
    texts.write_lines(tmp_path / "pairs.jsonl", pairs)
    job.write_text(
        "model: {path: gpt}\ndata: {path: pairs.jsonl, tokenizer: bytes, cache: cache}\noptimizer: {lr: 0.002}\n"
        "train: {objective: dpo, steps: 3, batch_size: 4, threads: 1, device: cpu}\n"
        "schedule: {kind: zbv, microbatches: 2}\neval: {prompts: pairs.jsonl, max_tokens: 3, every: 3}\n"
    )
    ours = [line["loss"] for line in train(job, tmp_path / "out")]
    assert ours == pytest.approx([line["loss"] for line in harness.train(job, tmp_path / "cpu")], abs=0.01)
    assert ours[-1] < ours[0] - 0.1
    assert (tmp_path / "out/samples.jsonl").read_text().count("\n") == 4


def test_a_rank_that_is_killed_inside_the_all_to_all_is_named(tmp_path):
    kills.check_a_kill_inside_the_all_to_all([WORKER, "train"], tmp_path)


@pytest.mark.parametrize(
    "settings",
    [[], ["lora.rank=8"], ["lora.rank=8", "lora.targets=[q_proj, embed_tokens, lm_head]"]],
    ids=["full", "lora", "lora on the embedding and the head"],
)
def test_a_chat_job_follows_transformers(tmp_path, settings):
    job = oracle.make_job(tmp_path, dtype=torch.bfloat16, model=QWEN, vocab_size=texts.VOCABULARY)
    tokenizer = texts.save_tokenizer("smollm", tmp_path / "gpt")
    questions = texts.PROSE.splitlines()[:16]
    chats = [
        [{"role": "user", "content": line[:30]}, {"role": "assistant", "content": "The gate is open."}]
        for line in questions
    ]
    texts.write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    job.write_text(
        "model: {path: gpt}\ndata: {path: chats.jsonl, shuffle: false, cache: cache}\noptimizer: {lr: 0.01}\n"
        "train: {batch_size: 2, threads: 1, device: cpu}\nschedule: {kind: 1f1b}\n"
    )
    metrics = train(job, tmp_path / "out", *settings)

    model = oracle.load(tmp_path / "gpt").float()
    if settings:
        harness.train(job, tmp_path / "start", *settings, "train.steps=1", "optimizer.lr=0")
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start/model", is_trainable=True)
    examples = [texts.chat_example(tokenizer, chat) for chat in chats]
    expected = oracle.train_on_examples(model, examples, batch_size=2, lr=0.01)
    ours = [line["loss"] for line in metrics]
    gap = max(abs(a - b) for a, b in zip(ours, expected, strict=True))
    print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}, largest difference {gap:.1e}")
    assert ours == pytest.approx(expected, abs=0.02, rel=0)
    assert ours[-1] < ours[0] - 0.5
    if len(settings) > 1:
        return

    # The first step's tokens and MFU, from the model's own matrices.
    lengths = [len(example["input_ids"]) - 1 for example in examples[:2]]
    targets = sum(label != -100 for example in examples[:2] for label in example["labels"][1:])
    passes = {p: 6 if p.requires_grad else 4 for p in model.parameters() if p.dim() == 2}
    head = model.get_output_embeddings().weight
    flops = sum(count * p.numel() * (targets if p is head else sum(lengths)) for p, count in passes.items())
    flops += 12 * QWEN["num_hidden_layers"] * 32 * sum(math.comb(length + 1, 2) for length in lengths)
    assert metrics[0]["tokens"] == targets
    assert metrics[0]["mfu"] == pytest.approx(flops / (2 * 989e12 * metrics[0]["step_ms"] / 1000), rel=1e-6, abs=0)


def peak_bytes(folder, model, blocks, *settings):
    """Of a step on one rank, whose microbatches are one sequence each and all go forward before any goes backward."""
    folder.mkdir()
    job = oracle.make_job(folder, dtype=torch.bfloat16, model=model, num_hidden_layers=blocks)
    return train(job, folder / "out", "schedule.kind=gpipe", "train.steps=1", *settings, ranks=1)[0][
        "peak_memory_bytes"
    ][0]


def saved_by_compiled_pytorch(model, length):
    config = transformers.AutoConfig.for_model(**model)
    decoder = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    x = torch.randn(1, length, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    angles = decoder.rotary_emb(x, torch.arange(length)[None])
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    # Inductor's choice of what to save, without its code generation.
    block = torch.compile(decoder.layers[0], backend="aot_eager_decomp_partition", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x, position_embeddings=angles)
    shared = {tensor.untyped_storage().data_ptr() for tensor in (*decoder.parameters(), *angles)}
    return sum(size for address, size in saved.items() if address not in shared)


@pytest.mark.parametrize("model", [oracle.LLAMA, QWEN], ids=["llama", "qwen3"])
def test_a_block_saves_no_more_than_compiled_pytorch(tmp_path, model):
    peaks = {
        (blocks, count): peak_bytes(tmp_path / f"{blocks} {count}", model, blocks, f"train.batch_size={count}")
        for blocks in (1, 2)
        for count in (2, 3)
    }
    ours = (peaks[2, 3] - peaks[2, 2]) - (peaks[1, 3] - peaks[1, 2])
    # On a GPU, flash attention also saves 24 bytes of random state for PyTorch, as it does for us.
    theirs = saved_by_compiled_pytorch(model, oracle.SHAPE["length"]) + 24
    print(json.dumps({"ours": ours, "compiled": theirs}))
    assert theirs / 2 < ours <= theirs


@pytest.mark.parametrize(
    ("settings", "limit"), [([], 16.5), (["lora.rank=1", "lora.targets=[q_proj]"], 2.3)], ids=["trained", "frozen"]
)
def test_bytes_for_each_parameter(tmp_path, settings, limit):
    model = oracle.LLAMA | {"hidden_size": 256, "intermediate_size": 512}
    settings = [*settings, "train.batch_size=1", "data.sequence_length=2"]
    peaks = [peak_bytes(tmp_path / str(blocks), model, blocks, *settings) for blocks in (1, 2)]
    each = (peaks[1] - peaks[0]) / (256 * (3 * 256 + 3 * 512))
    print(f"{each:.2f} bytes")
    assert math.floor(limit) <= each <= limit
