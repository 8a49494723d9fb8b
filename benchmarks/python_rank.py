"""One rank of sluice.Pipeline on a Llama workload, with the model of `transformers`. It prints as peer.py does."""

import argparse
import json
import pathlib
import time
from typing import Any

import torch
import transformers

import sluice
from benchmarks import peer, torch_gpt2, workloads


def open_pipeline(folder: pathlib.Path, workload: workloads.Workload, model: Any, loss: Any) -> sluice.Pipeline:
    return sluice.Pipeline(
        model,
        batch_of(workloads.read_batches(workload, folder)[0]),
        loss=loss,
        weights=folder / "model",
        optimizer=sluice.AdamW(workloads.LEARNING_RATE, weight_decay=workloads.WEIGHT_DECAY),
        microbatches=workload.microbatches,
        clip_norm=None,
    )


def empty_model(folder: pathlib.Path) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.from_pretrained(folder / "model"), dtype=torch.float32)


def batch_of(rows: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": rows[:, :-1].contiguous(), "shift_labels": rows[:, 1:].contiguous()}


def next_token_loss(output: Any, microbatch: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch_gpt2.loss(output.logits, microbatch["shift_labels"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--steps", type=int, required=True)
    arguments = parser.parse_args()
    workload = workloads.Workload.load(arguments.folder)
    lines = []
    with open_pipeline(arguments.folder, workload, empty_model(arguments.folder), next_token_loss) as pipe:
        for rows in workloads.read_batches(workload, arguments.folder)[: arguments.steps]:
            start = time.perf_counter()
            pipe.forward_backward(batch_of(rows))
            loss = pipe.step().loss
            lines += [{"loss": loss, "step_ms": 1000 * (time.perf_counter() - start)}] * (pipe.rank == 0)
    print("\n".join(map(json.dumps, [*lines, {"peak_memory_bytes": [peer.peak_resident_bytes()]}])))


if __name__ == "__main__":
    main()
