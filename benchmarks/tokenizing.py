"""Compares `sluice tokenize` with `datasets` and `tokenizers`, and shows its peak memory on ten times the data.

It downloads SmolLM2's tokenizer. The text is the source code of PyTorch and `transformers`, with its documentation.
"""

import argparse
import itertools
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import datasets
import huggingface_hub
import transformers

from benchmarks import memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By file name, the loader of `datasets` and whether the examples are chats.
FILES = {
    "text.jsonl": ("json", False),
    "text.csv": ("csv", False),
    "chats.jsonl": ("json", True),
    "chats.parquet": ("parquet", True),
}
PASSAGE = 500  # characters


def passages(megabytes: int) -> Iterator[str]:
    packages = pathlib.Path(transformers.__file__).parent.parent
    files = sorted(file for name in ("torch", "transformers") for file in (packages / name).rglob("*.py"))
    texts = (file.read_text() for file in itertools.cycle(files))
    pieces = (text[start : start + PASSAGE] for text in texts for start in range(0, len(text) - PASSAGE, PASSAGE))
    # Sluice would not repeat an end token that a passage has.
    return itertools.islice((piece for piece in pieces if "<|" not in piece), megabytes * 10**6 // PASSAGE)


def write(path: pathlib.Path, megabytes: int) -> None:
    loader, is_chat = FILES[path.name]
    rows = [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, four, strict=True)
            ]
        }
        if is_chat
        else {"text": "".join(four)}
        for four in itertools.batched(passages(megabytes), 4)
    ]
    getattr(datasets.Dataset.from_list(rows), f"to_{loader}")(path, batch_size=1000)


def run_peer(model: str, path: pathlib.Path, processes: int | None) -> None:
    """Prints the seconds that it took, without starting Python, and the number of tokens."""
    start = time.monotonic()
    # This class follows tokenizer.json, as Sluice does.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    loader, is_chat = FILES[path.name]

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        if is_chat:
            texts = tokenizer.apply_chat_template(batch["messages"], tokenize=False)
        else:
            texts = [text + tokenizer.eos_token for text in batch["text"]]
        return {"input_ids": [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts)]}

    data = datasets.load_dataset(loader, data_files=str(path), split="train", cache_dir=str(path.parent / "cache"))
    data = data.map(encode, batched=True, remove_columns=data.column_names, num_proc=processes)
    seconds = time.monotonic() - start
    print(json.dumps([seconds, sum(len(chunk.flatten()) for chunk in data.data["input_ids"].chunks)]))


def peer(model: str, path: pathlib.Path, processes: int | None) -> tuple[float, int]:
    command = [sys.executable, "-m", "benchmarks.tokenizing", "--peer", model, str(path), str(processes or 0)]
    variables = {"TOKENIZERS_PARALLELISM": str(processes is None).lower(), "HF_HUB_OFFLINE": "1"}
    seconds, tokens = json.loads(subprocess.check_output(command, env=os.environ | variables))
    shutil.rmtree(path.parent / "cache")
    return seconds, tokens


def arguments(model: str, path: pathlib.Path) -> list[str]:
    job = path.parent / "job.yaml"
    job.write_text(
        json.dumps({"model": {"path": model, "init": "random"}, "data": {"path": path.name, "cache": "cache"}})
    )
    return ["tokenize", str(job)]


def sluice(model: str, path: pathlib.Path) -> tuple[float, int]:
    """Returns the seconds of the whole process, and its peak memory."""
    start = time.monotonic()
    peak = memory.peak_bytes(arguments(model, path))
    seconds = time.monotonic() - start
    shutil.rmtree(path.parent / "cache")
    return seconds, peak


def count_tokens(model: str, path: pathlib.Path) -> int:
    lines = subprocess.check_output(["cli/sluice", *arguments(model, path), "--ids"]).splitlines()
    shutil.rmtree(path.parent / "cache")
    return sum(len(json.loads(line)["input_ids"]) for line in lines)


def compare(model: str, path: pathlib.Path, megabytes: int, rounds: int) -> str:
    write(path, megabytes)
    # The peer may use the threads of `tokenizers`, or the processes of `datasets`.
    trials = {count: peer(model, path, count) for count in (None, len(os.sched_getaffinity(0)))}
    processes = min(trials, key=lambda count: trials[count])
    tokens = trials[processes][1]
    # `--ids` leaves out the line break that ends each chat, since it is no target.
    if not 0 <= tokens - count_tokens(model, path) <= megabytes * 10**6 // (4 * PASSAGE) * FILES[path.name][1]:
        sys.exit(f"{path.name}: the two sides have different tokens")
    pairs = [(sluice(model, path), peer(model, path, processes)[0]) for _ in range(rounds)]
    ratios = sorted(theirs / ours for (ours, _), theirs in pairs)
    rates = [tokens / 1e6 / statistics.median(times) for times in ([p[0][0] for p in pairs], [p[1] for p in pairs])]
    write(path, 10 * megabytes)
    peaks = [max(peak for (_, peak), _ in pairs), sluice(model, path)[1]]
    return (
        f"| `{path.name}` | {rates[0]:.2f}, {rates[1]:.2f} | {statistics.median(ratios):.1f} "
        f"({ratios[0]:.1f} to {ratios[-1]:.1f}) | {peaks[0] >> 20}, {peaks[1] >> 20} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    if options.peer:
        run_peer(options.peer[0], pathlib.Path(options.peer[1]), int(options.peer[2]) or None)
        return
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json"])
    print("| File | Million tokens/s, Sluice and peer | Ratio (range) | Sluice's MiB, and on ten times the data |")
    print("|---|---|---|---|")
    for name in FILES:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(model, pathlib.Path(folder, name), options.megabytes, options.rounds), flush=True)


if __name__ == "__main__":
    main()
