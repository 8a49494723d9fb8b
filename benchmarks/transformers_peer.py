"""Trains a Llama-family workload with plain `transformers` in one process, and prints a JSON line for each step."""

import argparse
import json
import pathlib
import resource
import time

import torch

from benchmarks import torch_gpt2, torch_llama, workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sequences", type=int, required=True, help="in a microbatch")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    workload = workloads.Workload.load(arguments.folder)
    model = torch_llama.load_model(workload, arguments.folder, arguments.device)
    optimizer = workloads.make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])

    def score(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch_gpt2.loss(model.lm_head(hidden).float(), targets)

    if arguments.compile:
        # A block at a time, so that the blocks share their code.
        for block in model.model.layers:
            block.compile()
    head = torch.compile(score) if arguments.compile else score

    for batch in workloads.read_batches(workload, arguments.folder)[: arguments.steps]:
        start = time.perf_counter()
        losses = []
        for rows in batch.to(arguments.device).split(arguments.sequences):
            with torch.autocast(arguments.device, torch.bfloat16, enabled=workload.precision == "bf16"):
                hidden = model.model(rows[:, :-1].contiguous()).last_hidden_state
                loss = head(hidden, rows[:, 1:].contiguous()) * (len(rows) / len(batch))
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        total = torch.stack(losses).sum().item()
        print(json.dumps({"loss": total, "step_ms": 1000 * (time.perf_counter() - start)}))
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        json.dumps({"peak_memory_bytes": [on_host if arguments.device == "cpu" else torch.cuda.max_memory_allocated()]})
    )


if __name__ == "__main__":
    main()
