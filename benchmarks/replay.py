"""Measures what replaying a model's `forward` on every stage costs. docs/performance.md gives the method."""

import collections
import dataclasses
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks import llama_shape, python_rank, workloads
from sluice.replay.stage import Pass, Stage

STAGES = 4
SHAPES = {
    "SmolLM2's": dataclasses.replace(llama_shape.SMOLLM2_135M, blocks=32, vocabulary=4096),
    "Width 256": llama_shape.LlamaShape("llama", 32, 256, 704, 4, 4, 2048, length=128),
}

spent: collections.Counter[str] = collections.Counter()


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds up the thread's processor time, which leaves out the other ranks that share its core."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.thread_time_ns()
        try:
            return function(*args, **kwargs)
        finally:
            spent[name] += time.thread_time_ns() - start

    return wrapper


def be_rank(folder: pathlib.Path) -> None:
    """Prints the rank's milliseconds in a step: all of them, and those of forward passes outside units and the loss."""
    call: Any = Pass.call
    Pass.call = lambda self, unit, forward, *rest: call(self, unit, timed("model", forward), *rest)  # type: ignore[method-assign]
    Stage.run = timed("passes", Stage.run)  # type: ignore[method-assign]
    workload, loss = workloads.Workload.load(folder), timed("model", python_rank.next_token_loss)
    steps = []
    with python_rank.open_pipeline(folder, workload, python_rank.empty_model(folder), loss) as pipe:
        for rows in workloads.read_batches(workload, folder):
            spent.clear()
            timed("step", pipe.forward_backward)(python_rank.batch_of(rows))
            timed("step", pipe.step)()
            steps.append((spent["step"] / 1e6, (spent["passes"] - spent["model"]) / 1e6))
    medians = [statistics.median(each) for each in zip(*steps[workload.warm_up_steps :], strict=True)]
    (folder / f"{pipe.world_size}.{pipe.rank}.json").write_text(json.dumps(medians))


def run(folder: pathlib.Path, ranks: int) -> list[list[float]]:
    settings = [f"parallel.pipeline={ranks}", "schedule.kind=1f1b", "train.threads=1", "train.device=cpu"]
    subprocess.run([sys.executable, "-m", "sluice", "run", "benchmarks/replay.py", *settings, folder], check=True)
    return [json.loads((folder / f"{ranks}.{rank}.json").read_text()) for rank in range(ranks)]


def main() -> None:
    print("| Blocks | A stage's share of a step, ms | Replay on each stage, ms | Largest share |\n|---|---|---|---|")
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as path:
            folder = pathlib.Path(path)
            workloads.write_job(workloads.Workload(shape, 8, 1, warm_up_steps=1, timed_steps=2), folder)
            # No pipeline's step is shorter than an equal share of one process's.
            share = run(folder, 1)[0][0] / STAGES
            replays = [replay for _, replay in run(folder, STAGES)]
        print(
            f"| {name} | {share:,.0f} | {', '.join(f'{each:.0f}' for each in replays)} | {max(replays) / share:.1%} |"
        )


if __name__ == "__main__":
    be_rank(pathlib.Path(sys.argv[1])) if sys.argv[1:] else main()
