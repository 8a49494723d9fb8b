"""One rank of `torch.distributed.pipelining` on a workload. The last stage's rank prints a JSON line for each step."""

import argparse
import itertools
import json
import os
import pathlib
import time

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from benchmarks import torch_gpt2, workloads

RANKS = 2
# The rank of each stage.
PLACEMENTS = {
    "1F1B": (0, 1),
    "GPipe": (0, 1),
    "Interleaved1F1B": (0, 1, 0, 1),
    "InterleavedZeroBubble": (0, 1, 0, 1),
    "ZBVZeroBubble": (0, 1, 1, 0),
    "DualPipeV": (0, 1, 1, 0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--schedule", choices=PLACEMENTS, required=True)
    parser.add_argument("--split", type=int, nargs="+", required=True)
    parser.add_argument("--pin", action="store_true", help="keep each rank on a core of its own")
    arguments = parser.parse_args()
    workload = workloads.WORKLOADS[arguments.workload]
    placement = PLACEMENTS[arguments.schedule]

    if arguments.pin:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[arguments.rank]])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{arguments.folder}/store", rank=arguments.rank, world_size=RANKS)
    bounds = [0, *itertools.accumulate(arguments.split)]
    stages = []
    for index, rank in enumerate(placement):
        if rank == arguments.rank:
            layers = torch_gpt2.load_layers(
                workload.shape, range(*bounds[index : index + 2]), arguments.folder / "model/model.safetensors"
            )
            stages.append(pipelining.PipelineStage(layers, index, len(placement), torch.device("cpu")))
    schedule = getattr(pipelining, f"Schedule{arguments.schedule}")(
        stages if len(stages) > 1 else stages[0], workload.microbatches, loss_fn=torch_gpt2.loss
    )
    optimizer = workloads.make_optimizer([parameter for stage in stages for parameter in stage.submod.parameters()])

    for rows in workloads.read_batches(workload, arguments.folder)[: arguments.steps]:
        start = time.perf_counter()
        losses: list[torch.Tensor] = []
        inputs = [rows[:, :-1].contiguous()] if placement[0] == arguments.rank else []
        targets = {"target": rows[:, 1:].contiguous(), "losses": losses} if placement[-1] == arguments.rank else {}
        schedule.step(*inputs, **targets, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        # Sluice's step time, too, runs until every rank has stepped.
        dist.barrier()
        step_ms = 1000 * (time.perf_counter() - start)
        if losses:
            print(json.dumps({"loss": torch.stack(losses).mean().item(), "step_ms": step_ms}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
