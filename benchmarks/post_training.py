"""Compares sampling with batched `generate` of `transformers`, and a DPO step with TRL's, on the same two cores."""

import argparse
import dataclasses
import functools
import json
import os
import pathlib
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tokenizers
import torch
import transformers

import sluice
from benchmarks import blas, llama_shape, runs, tensor_file, trl_peer

SAMPLING_SHAPE = dataclasses.replace(llama_shape.SMOLLM2_135M, tied=True)
SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = 32, 32, 64
# A third of the blocks and of the vocabulary.
DPO_SHAPE = dataclasses.replace(SAMPLING_SHAPE, blocks=10, vocabulary=16384, length=512)
PAIRS, STEPS, LEARNING_RATE = 8, 5, 1e-5
# What each side may choose from. The fastest is kept.
LAYOUTS = [["parallel.pipeline=2", "train.threads=1"], ["parallel.pipeline=1", "train.threads=2"]]
PEER_CHOICES = {"sampling": ["dynamic", "static"], "dpo": ["1", "2", "4"]}


def prompts() -> list[list[int]]:
    dice = random.Random(0)
    return [dice.choices(range(SAMPLING_SHAPE.vocabulary), k=PROMPT_TOKENS) for _ in range(SEQUENCES)]


def pairs() -> list[dict[str, list[int]]]:
    """Each prompt and answer has 16 to 160 tokens, log-uniformly. An answer ends with the EOS token, 0."""
    dice = random.Random(0)

    def tokens() -> list[int]:
        return dice.choices(range(1, DPO_SHAPE.vocabulary), k=round(16 * 10 ** dice.random()))

    return [{"prompt": tokens(), "chosen": [*tokens(), 0], "rejected": [*tokens(), 0]} for _ in range(PAIRS * STEPS)]


def write_job(folder: pathlib.Path, shape: llama_shape.LlamaShape, precision: str) -> None:
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(shape.hugging_face_config()))
    tensor_file.write(shape.random_weights(torch.Generator().manual_seed(0)), folder / "model/model.safetensors")
    lines = [json.dumps({f"{key}_ids": ids for key, ids in pair.items()}) for pair in pairs()]
    (folder / "pairs.jsonl").write_text("\n".join(lines))
    job = {
        "model": {"path": "model"},
        "data": {"cache": "cache", "shuffle": False},
        "schedule": {"microbatches": 4},
        "train": {"batch_size": PAIRS, "device": "cpu", "precision": precision},
        "optimizer": {"lr": LEARNING_RATE},
        "output": "out",
    }
    (folder / "job.yaml").write_text(json.dumps(job))


def timed(generate: Callable[[int], object]) -> dict[str, float]:
    generate(2)
    start = time.perf_counter()
    generate(NEW_TOKENS)
    return {"ms": 1000 * (time.perf_counter() - start)}


def summary(steps: list[dict[str, float]]) -> dict[str, float]:
    return {"ms": statistics.mean(step["step_ms"] for step in steps[2:]), "loss": steps[-1]["loss"]}


def ours(task: str, folder: pathlib.Path, layout: list[str]) -> dict[str, float]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = ["cli/sluice", "run", str(folder / "job.yaml"), *layout]
    if task == "dpo":
        subprocess.run(
            [*command, "train.objective=dpo", f"data.path={folder}/pairs.jsonl"], check=True, stdout=subprocess.DEVNULL
        )
        return summary([json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()])
    with subprocess.Popen([*command, "--serve"], stdout=subprocess.DEVNULL) as job:
        try:
            driver = sluice.Driver(folder / "out")
            return timed(lambda count: driver.generate(prompts(), max_tokens=count))
        finally:
            job.kill()


def be_peer(task: str, folder: pathlib.Path, choice: str, precision: str) -> dict[str, float]:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    dtype = torch.bfloat16 if task == "sampling" and precision == "bf16" else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype)
    if task == "sampling":
        rows = torch.tensor(prompts())
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "cache_implementation": choice}
        return timed(
            lambda count: model.generate(rows, attention_mask=torch.ones_like(rows), max_new_tokens=count, **options)
        )
    # A word for each token id, so that both sides train on the same tokens.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{i}>": i for i in range(DPO_SHAPE.vocabulary)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, eos_token="<0>", pad_token="<0>")  # type: ignore[no-untyped-call]
    texts = [{key: "".join(f" <{i}>" for i in ids) for key, ids in pair.items()} for pair in pairs()]
    sizes: dict[str, Any] = {
        "per_device_train_batch_size": int(choice),
        "gradient_accumulation_steps": PAIRS // int(choice),
    }
    return summary(
        trl_peer.train(model, tokenizer, texts, learning_rate=LEARNING_RATE, bf16=precision == "bf16", **sizes)
    )


def theirs(task: str, folder: pathlib.Path, precision: str, library: str, choice: str) -> dict[str, float]:
    preload = f"{runs.ALLOCATORS['tcmalloc']['LD_PRELOAD']} {blas.preload(library)}"
    environment = os.environ | {
        "LD_PRELOAD": preload,
        "OMP_NUM_THREADS": "2",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TQDM_DISABLE": "1",
    }
    command = [
        sys.executable,
        "-m",
        "benchmarks.post_training",
        task,
        f"--precision={precision}",
        "--peer",
        str(folder),
        choice,
    ]
    result: dict[str, float] = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    return result


def compare(task: str, precision: str, library: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        write_job(folder, DPO_SHAPE if task == "dpo" else SAMPLING_SHAPE, precision)
        own, peer = functools.partial(ours, task, folder), functools.partial(theirs, task, folder, precision, library)
        trials = [own(each)["ms"] for each in LAYOUTS]
        layout = LAYOUTS[trials.index(min(trials))]
        choice = min(PEER_CHOICES[task], key=lambda each: peer(each)["ms"])
        results = [(own(layout), peer(choice)) for _ in range(rounds)]
    ratios = sorted(other["ms"] / mine["ms"] for mine, other in results)
    print(f"{task} in {precision}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) times as fast")
    print(f"  Sluice's trials: {trials[0]:.0f} ms on two ranks, and {trials[1]:.0f} ms on one with two threads")
    print(f"  Sluice with {' '.join(layout)}: {results[-1][0]}\n  the peer with {choice}: {results[-1][1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(PEER_CHOICES), help="sampling or dpo; by default both")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        folder, choice = arguments.peer
        print(json.dumps(be_peer(arguments.tasks[0], pathlib.Path(folder), choice, arguments.precision)))
        return
    library = blas.fastest()
    for task in arguments.tasks:
        compare(task, arguments.precision, library, arguments.rounds)


if __name__ == "__main__":
    main()
