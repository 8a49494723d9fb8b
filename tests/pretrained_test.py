"""Fine-tunes gpt2, SmolLM2 and Granite with experts on two workers. It downloads them (3.5 GB) on first use."""

import json
import pathlib

import huggingface_hub
import peft
import pytest
import tokenizers
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests import harness, oracle, texts
from tests.data import jobs

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class QuickBf16Matmuls(TorchDispatchMode):
    """Sums in fp32 and rounds once, as a GPU does. Without AVX-512, PyTorch's own bf16 matmul would take minutes."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            return operation(*(each.float() for each in args)).bfloat16()
        return operation(*args, **kwargs or {})


def test_gpt2_fine_tunes_as_in_transformers(tmp_path):
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    source = huggingface_hub.snapshot_download("openai-community/gpt2", allow_patterns=files)
    text = pathlib.Path("examples/tiny_gpt/corpus.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text)["input_ids"]
    job = harness.write_job(tmp_path, init="pretrained", tokens=tokens)
    overrides = [
        f"model.path={source}",
        "model.dropout=0",
        "parallel.pipeline=2",
        "optimizer.lr=1e-4",
        "data.sequence_length=32",
        "train.batch_size=4",
    ]
    ours = [line["loss"] for line in harness.train(job, tmp_path / "out", *overrides)]

    model = transformers.AutoModelForCausalLM.from_pretrained(source).eval()
    theirs, _ = oracle.train(model, tokens, [1e-4] * 10, batch_size=4, length=32)
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"loss {ours[0]:.4f} to {ours[-1]:.4f}, largest difference {gap:.1e}")
    assert ours == pytest.approx(theirs, abs=1e-3, rel=0)
    assert ours[-1] < ours[0] - 1

    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out/model")(text)["input_ids"] == tokens
    with torch.no_grad():
        exported, trained = (
            oracle.loss_of(each, tokens, 10, 4, 32).item() for each in (oracle.load(tmp_path / "out/model"), model)
        )
    assert exported == pytest.approx(trained, abs=1e-3, rel=0)


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL])
def test_real_tokenizers(name, tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(f"model: {{path: {name}}}\ndata: {{path: data.jsonl, cache: cache}}\n")
    texts.write_lines(tmp_path / "data.jsonl", [{"text": text} for text in texts.SAMPLES])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encode = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json")).encode
    expected = [[*encode(text).ids, tokenizer.eos_token_id] for text in texts.SAMPLES]
    assert [line["input_ids"] for line in texts.tokenized(job)] == expected


def test_granites_template(tmp_path):
    source = huggingface_hub.snapshot_download(GRANITE, allow_patterns=["tokenizer*.json"])
    job = jobs.Job(tmp_path)
    job.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    job.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(harness.MODEL | {"vocab_size": 50000, "n_positions": 999}))
    chat = {"messages": jobs.turns("Is it open?", "Not yet.", "And now?", "Two."), "tools": [jobs.TOOL]}
    [example] = job.examples([chat])
    assert (
        example["input_ids"]
        == job.tokenizer.apply_chat_template(chat["messages"], tools=chat["tools"])["input_ids"][:-1]
    )
    assert job.trained_parts(example) == ["Not yet.<|end_of_text|>", "Two.<|end_of_text|>"]
    # The template writes no call but one that is spelled out in a message's content.
    assert "drops tool calls" in job.refusal([chat | {"messages": jobs.with_call()}])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_chat_example_follows_transformers(tmp_path, lora, precision, tolerance):
    """In bf16, `transformers` runs under autocast. Both then lag behind fp32, since the first updates are smaller than
    the rounding of a weight or of a layer's output."""
    job = pathlib.Path("examples/chat.yaml")
    settings = [
        "train.steps=6",
        "data.shuffle=false",
        f"data.cache={tmp_path}",
        f"train.precision={precision}",
        "model.export_dtype=fp32",
    ]
    settings += ["lora.rank=8", "optimizer.lr=1e-3"] * lora
    ours = [line["loss"] for line in harness.train(job, tmp_path / "out", *settings)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chats = [json.loads(line)["messages"] for line in job.with_suffix(".jsonl").read_text().splitlines()]
    examples = [texts.chat_example(tokenizer, chat) for chat in chats[:24]]

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    model = base()
    if lora:
        harness.train(job, tmp_path / "start", *settings, "train.steps=1", "optimizer.lr=0")
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start/model", is_trainable=True)
    with QuickBf16Matmuls():
        theirs = oracle.train_on_examples(model, examples, 4, lr=1e-3 if lora else 1e-4, bf16=precision == "bf16")
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"loss {ours[0]:.4f} to {ours[-1]:.4f}, largest difference {gap:.1e}")
    assert ours == pytest.approx(theirs, abs=tolerance, rel=0)

    result = (
        peft.PeftModel.from_pretrained(base(), tmp_path / "out/model") if lora else oracle.load(tmp_path / "out/model")
    )
    with torch.no_grad():
        exported, trained = (oracle.example_loss(each, examples[:4]).item() for each in (result, model))
    assert exported == pytest.approx(trained, abs=tolerance, rel=0)
    assert exported < ours[0] - 0.5

    question = chats[0][:1]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = result.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    said = harness.sluice("generate", tmp_path / "out", question[0]["content"], "--temperature=0", "--max-tokens=20")
    assert said.stdout == tokenizer.decode(answer, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    "layout", [["parallel.pipeline=2"], ["parallel.pipeline=1", "parallel.expert=2"]], ids=["pipeline", "experts"]
)
def test_granite_with_experts_follows_transformers(tmp_path, layout):
    """Only three steps: after five, `transformers` with eager attention is 3e-3 from `transformers` with its default,
    probably because rounding flips a few choices of experts."""
    job = pathlib.Path("examples/chat.yaml")
    huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    settings = [f"model.path={GRANITE}", *layout, "data.shuffle=false", f"data.cache={tmp_path}", "lora.rank=8"]
    settings += ["train.precision=fp32", "train.router_loss=0"]
    harness.train(job, tmp_path / "start", *settings, "train.steps=1", "optimizer.lr=0")
    settings += ["train.steps=4", "optimizer.lr=1e-3", "checkpoint.every=3"]
    *ours, fourth = (line["loss"] for line in harness.train(job, tmp_path / "out", *settings))
    assert harness.sluice("export", tmp_path / "out/checkpoints/step-3", tmp_path / "adapter").returncode == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    chats = [json.loads(line)["messages"] for line in job.with_suffix(".jsonl").read_text().splitlines()]
    examples = texts.tokenized(job, *settings)[:16]
    assert examples[0]["input_ids"] == tokenizer.apply_chat_template(chats[0])["input_ids"][:-1]
    base = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "start/model", is_trainable=True)
    theirs = oracle.train_on_examples(model, examples[:12], 4, lr=1e-3)
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"loss {ours[0]:.4f} to {ours[-1]:.4f}, largest difference {gap:.1e}")
    assert ours == pytest.approx(theirs, abs=1e-3, rel=0)

    with torch.no_grad():
        exported = oracle.example_loss(
            peft.PeftModel.from_pretrained(model.unload(), tmp_path / "adapter"), examples[12:]
        ).item()
    assert exported == pytest.approx(fourth, abs=1e-3, rel=0)
    assert exported < ours[0] - 0.5
