"""One rank of `torch.distributed.pipelining` on a workload. The last stage's rank prints a JSON line for each step."""

import argparse
import functools
import itertools
import json
import os
import pathlib
import time
from collections.abc import Callable

import torch
import torch._functorch.config
import torch.distributed as dist
from torch.distributed import pipelining

from benchmarks import torch_gpt2, workloads

# From a batch to its microbatches' losses, on the rank that has them.
Step = Callable[[torch.Tensor], list[torch.Tensor]]

RANKS = 2
# One process that accumulates the microbatches' gradients in a plain loop.
ALONE = "alone"
# The rank of each stage.
PLACEMENTS = {
    ALONE: (0,),
    "1F1B": (0, 1),
    "GPipe": (0, 1),
    "Interleaved1F1B": (0, 1, 0, 1),
    "InterleavedZeroBubble": (0, 1, 0, 1),
    "ZBVZeroBubble": (0, 1, 1, 0),
    "DualPipeV": (0, 1, 1, 0),
}


def peak_resident_bytes() -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def load_stages(
    workload: workloads.Workload, folder: pathlib.Path, stages: dict[int, range]
) -> dict[int, torch.nn.Module]:
    """From each stage's layers."""
    if isinstance(workload.shape, torch_gpt2.Shape):
        weights = folder / "model/model.safetensors"
        return {index: torch_gpt2.load_layers(workload.shape, layers, weights) for index, layers in stages.items()}
    # Here, so that the GPT-2 peer's memory does not include `transformers`.
    from benchmarks import torch_llama

    everything = torch_llama.load_layers(workload, folder)
    return {index: torch.nn.Sequential(*(everything[i] for i in layers)) for index, layers in stages.items()}


def plain_step(model: torch.nn.Module, microbatches: int, rows: torch.Tensor) -> list[torch.Tensor]:
    losses = []
    for part in rows.chunk(microbatches):
        loss = torch_gpt2.loss(model(part[:, :-1].contiguous()), part[:, 1:])
        (loss / microbatches).backward()
        losses.append(loss.detach())
    return losses


def pipeline_step(arguments: argparse.Namespace, modules: dict[int, torch.nn.Module], microbatches: int) -> Step:
    placement = PLACEMENTS[arguments.schedule]
    stages = [
        pipelining.PipelineStage(module, index, len(placement), torch.device("cpu"))
        for index, module in modules.items()
    ]
    loss = torch.compile(torch_gpt2.loss) if arguments.compile else torch_gpt2.loss
    schedule = getattr(pipelining, f"Schedule{arguments.schedule}")(
        stages if len(stages) > 1 else stages[0], microbatches, loss_fn=loss
    )

    def step(rows: torch.Tensor) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        inputs = [rows[:, :-1].contiguous()] if placement[0] == arguments.rank else []
        targets = {"target": rows[:, 1:].contiguous(), "losses": losses} if placement[-1] == arguments.rank else {}
        schedule.step(*inputs, **targets, return_outputs=False)
        return losses

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--schedule", choices=PLACEMENTS, required=True)
    parser.add_argument("--split", type=int, nargs="+", required=True)
    parser.add_argument("--pin", action="store_true", help="keep each rank on a core of its own")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    # Under torch.compile, a split backward pass needs its buffers twice.
    torch._functorch.config.donated_buffer = arguments.schedule == ALONE or arguments.schedule.endswith(
        ("1F1B", "GPipe")
    )
    workload = workloads.Workload.load(arguments.folder)
    placement = PLACEMENTS[arguments.schedule]

    if arguments.pin:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[arguments.rank]])
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{arguments.folder}/store", rank=arguments.rank, world_size=len(set(placement))
    )
    bounds = [0, *itertools.accumulate(arguments.split)]
    own = {index: range(*bounds[index : index + 2]) for index, rank in enumerate(placement) if rank == arguments.rank}
    modules = load_stages(workload, arguments.folder, own)
    if arguments.compile:
        # A layer at a time, so that the blocks share their code.
        for layer in itertools.chain.from_iterable(module.children() for module in modules.values()):
            layer.compile()
    step = (
        functools.partial(plain_step, modules[0], workload.microbatches)
        if arguments.schedule == ALONE
        else pipeline_step(arguments, modules, workload.microbatches)
    )
    optimizer = workloads.make_optimizer(
        [parameter for module in modules.values() for parameter in module.parameters() if parameter.requires_grad]
    )

    for rows in workloads.read_batches(workload, arguments.folder)[: arguments.steps]:
        start = time.perf_counter()
        losses = step(rows)
        optimizer.step()
        optimizer.zero_grad()
        # Sluice's step time, too, runs until every rank has stepped.
        dist.barrier()
        step_ms = 1000 * (time.perf_counter() - start)
        if losses:
            print(json.dumps({"loss": torch.stack(losses).mean().item(), "step_ms": step_ms}))
    print(json.dumps({"peak_memory_bytes": [peak_resident_bytes()]}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
