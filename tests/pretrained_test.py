"""Fine-tunes openai-community/gpt2 on two workers. It downloads the model (550 MB) on first use."""

import pathlib

import huggingface_hub
import pytest
import torch
import transformers

from tests import harness, oracle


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
