"""Trains a Llama-family workload with plain `transformers` in one process, and prints a JSON line for each step.

Given several microbatch sizes, it trains with each from the same weights, until one does not fit the GPU.
"""

import argparse
import gc
import json
import pathlib
import resource
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import torch_gpt2, torch_llama, workloads


def cast_experts(model: Any) -> None:
    """Autocast passes over grouped matmuls, which would leave the experts in fp32 and several times slower."""

    def in_bf16(name: str) -> property:
        return property(lambda experts: experts._parameters[name].bfloat16())

    # On the class, so that the blocks still share their compiled code.
    for name in ("gate_up_proj", "down_proj"):
        setattr(type(model.model.layers[0].mlp.experts), name, in_bf16(name))


def train(
    model: Any, batches: torch.Tensor, sequences: int, *, bf16: bool, compiled: bool
) -> Iterator[dict[str, object]]:
    device = model.device.type
    optimizer = workloads.make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])

    def score(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch_gpt2.loss(model.lm_head(hidden).float(), targets)

    if compiled:
        # Code for an earlier size would otherwise make the compiler give up fixed shapes.
        torch.compiler.reset()
        # A block at a time, so that the blocks share their code.
        for block in model.model.layers:
            block.compile()
    head = torch.compile(score) if compiled else score

    for batch in batches:
        start = time.perf_counter()
        losses = []
        for rows in batch.to(device).split(sequences):
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                hidden = model.model(rows[:, :-1].contiguous()).last_hidden_state
                loss = head(hidden, rows[:, 1:].contiguous()) * (len(rows) / len(batch))
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        total = torch.stack(losses).sum().item()
        yield {"loss": total, "step_ms": 1000 * (time.perf_counter() - start)}
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield {"peak_memory_bytes": [on_host if device == "cpu" else torch.cuda.max_memory_allocated()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sequences", type=int, nargs="+", required=True, help="in a microbatch, from the fewest")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--experts", help="the experts_implementation")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--eager-too", action="store_true", help="with --compile, first train without it")
    arguments = parser.parse_args()
    workload = workloads.Workload.load(arguments.folder)
    batches = workloads.read_batches(workload, arguments.folder)[: arguments.steps]
    model = torch_llama.load_model(workload, arguments.folder, arguments.device)
    if arguments.experts:
        model.set_experts_implementation(arguments.experts)
    if workload.has_experts and workload.precision == "bf16":
        cast_experts(model)
    modes = [False, True] if arguments.eager_too else [arguments.compile]
    repeats = len(modes) * len(arguments.sequences) > 1
    initial = {weight: weight.to("cpu", copy=True) for weight in model.parameters() if weight.requires_grad and repeats}

    for compiled in modes:
        for sequences in arguments.sequences:
            model.zero_grad()
            for weight, value in initial.items():
                weight.detach().copy_(value)
            if arguments.device == "cuda":
                gc.collect()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            try:
                lines = list(train(model, batches, sequences, bf16=workload.precision == "bf16", compiled=compiled))
            except torch.OutOfMemoryError:
                break
            for line in lines:
                print(json.dumps(line | {"compiled": compiled, "sequences": sequences}), flush=True)


if __name__ == "__main__":
    main()
