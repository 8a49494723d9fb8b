"""Takes QLoRA steps on Mistral 7B's shape, with random weights, on two CPU workers, and prints their memory."""

import concurrent.futures
import dataclasses
import json
import pathlib
import random
import tempfile

from benchmarks import llama_shape, memory

SHAPE = dataclasses.replace(llama_shape.LLAMA_3_8B, vocabulary=32000, length=64)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(SHAPE.hugging_face_config()))
        dice = random.Random(0)
        examples = [{"input_ids": dice.choices(range(SHAPE.vocabulary), k=SHAPE.length)} for _ in range(2)]
        (folder / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in examples))
        job = {
            "model": {"path": "model", "init": "random", "quantize": "nf4"},
            "lora": {"rank": 8},
            "data": {"path": "data.jsonl", "cache": "cache"},
            "train": {"steps": 3, "batch_size": 2, "precision": "bf16", "threads": 1, "device": "cpu"},
            "output": "out",
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        commands = [
            ["worker", str(folder / "job.yaml"), f"--rank={rank}", "--world-size=2", "--coordinator=127.0.0.1:0"]
            for rank in range(2)
        ]
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            peaks = list(pool.map(memory.peak_bytes, commands))
        for step in map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines()):
            print(f"step {step['step']}: loss {step['loss']:.4f} in {step['step_ms'] / 1e3:.0f} s")
        predicted = sum(json.loads((folder / "out/plan.json").read_text())["peak_memory_bytes_by_rank"])
    print(f"The workers' peaks add up to {sum(peaks) / 2**30:.2f} GiB. The plan said {predicted / 2**30:.2f} GiB.")


if __name__ == "__main__":
    main()
