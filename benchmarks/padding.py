"""Compares the trained tokens/s of microbatches without padding and with it, on chats whose lengths vary tenfold."""

import argparse
import dataclasses
import json
import pathlib
import random
import statistics
import subprocess
import tempfile
from collections.abc import Callable

from benchmarks import llama_shape

# A fifth of the blocks and of the vocabulary.
SHAPE = dataclasses.replace(llama_shape.SMOLLM2_135M, blocks=6, vocabulary=9856, length=512, tied=True)
SHORTEST = 16
BATCH_SIZE = 32
STEPS = 4
LENGTHS: dict[str, Callable[[float], float]] = {
    "Mostly short (log-uniform)": lambda share: SHORTEST * 10**share,
    "Uniform": lambda share: SHORTEST * (1 + 9 * share),
}
SIDES = [
    ["data.padding=none"],
    ["data.padding=longest"],
    ["data.padding=longest", f"schedule.microbatches={BATCH_SIZE}"],
]


def write_job(folder: pathlib.Path, length_at: Callable[[float], float]) -> pathlib.Path:
    dice = random.Random(0)
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(SHAPE.hugging_face_config()))
    with (folder / "chats.jsonl").open("w") as lines:
        for _ in range(STEPS * BATCH_SIZE):
            ids = dice.choices(range(SHAPE.vocabulary), k=round(length_at(dice.random())))
            # The first third stands for the user's turn.
            labels = [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=lines)
    job = {
        "model": {"path": "model", "init": "random"},
        "data": {"path": "chats.jsonl", "cache": "cache"},
        "parallel": {"pipeline": 2},
        "schedule": {"microbatches": 4},
        "train": {"batch_size": BATCH_SIZE, "threads": 1, "device": "cpu"},
        "output": "out",
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def rate(job: pathlib.Path, settings: list[str]) -> float:
    """Returns the trained tokens/s after the first step."""
    subprocess.run(["cli/sluice", "run", str(job), *settings], check=True, stdout=subprocess.DEVNULL)
    steps = [json.loads(line) for line in (job.parent / "out/metrics.jsonl").read_text().splitlines()[1:]]
    return float(1e3 * sum(step["tokens"] for step in steps) / sum(step["step_ms"] for step in steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Lengths | Tokens/s | Over padded microbatches (range) | Over a microbatch for each chat (range) |")
    print("|---|---|---|---|")
    for name, length_at in LENGTHS.items():
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(pathlib.Path(folder), length_at)
            rates = [[rate(job, settings) for settings in SIDES] for _ in range(rounds)]
        ratios = [sorted(each[0] / each[side] for each in rates) for side in (1, 2)]
        cells = [f"{statistics.median(each):.2f} ({each[0]:.2f} to {each[-1]:.2f})" for each in ratios]
        print(f"| {name} | {statistics.median(each[0] for each in rates):.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
