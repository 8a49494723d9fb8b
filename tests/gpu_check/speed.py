"""Tokens/s, MFU, memory and the costliest kernels in bf16, for Sluice and for `transformers` on one device."""

import importlib.util
import json
import os
import shutil
import statistics
import sys
import time

from benchmarks import llama_shape, workloads
from tests import harness
from tests.gpu_check.machine import BUNDLE, DEVICE_TEST, NotRunError

# By name: the workload, and the numbers of sequences in a microbatch to try, from the smallest.
WORKLOADS = {
    "cuda": {
        "Qwen 2.5 0.5B": (workloads.Workload(llama_shape.QWEN_500M, 2, 16, 2, 3, precision="bf16"), (8, 16, 32)),
        "Qwen 2.5 1.5B": (workloads.Workload(llama_shape.QWEN_1500M, 2, 16, 2, 3, precision="bf16"), (4, 8, 16)),
        "32 experts, 1.3B": (workloads.Workload(llama_shape.EXPERTS_1B, 2, 8, 2, 3, precision="bf16"), (4, 8, 16)),
        "Llama 3 8B with LoRA": (
            workloads.Workload(llama_shape.LLAMA_3_8B, 2, 4, 2, 3, lora_rank=16, precision="bf16"),
            (2, 4, 8),
        ),
    },
    "cpu": {
        "a small Qwen with LoRA": (
            workloads.Workload(
                llama_shape.LlamaShape("qwen2", 2, 32, 64, 4, 2, 256, 16, tied=True),
                2,
                1,
                2,
                3,
                lora_rank=4,
                precision="bf16",
            ),
            (2,),
        ),
    },
}
LOSS_TOLERANCE = 0.05


def fastest(workload, runs):
    """Takes each run's lines by its microbatch size. Returns the tokens/s, the size and the lines of the fastest."""

    def rate(lines):
        step_ms = statistics.median([line["step_ms"] for line in lines if "loss" in line][workload.warm_up_steps :])
        return 1000 * workload.tokens_per_step / step_ms

    assert runs, "no microbatch size fits the memory"
    return max((rate(lines), size, lines) for size, lines in runs.items())


def compare(workload, sizes, machine, folder):
    """Prints each row as it comes. It fails if the losses disagree, never for a time."""
    job = workloads.write_job(workload, folder)

    def settings(size):
        return [job, f"schedule.microbatches={workload.batch_size // size}"]

    def sluice(tried, ranks=1):
        runs = {}
        for size in tried:
            output = folder / f"out-{ranks}-{size}"
            command = [BUNDLE / "cli/sluice", "worker", *settings(size), f"output={output}"]
            error = machine.run_steps(command, ranks, output, workload.steps)
            if "out of memory" in error.lower():
                break
            assert harness.steps_logged(output) == workload.steps, error
            runs[size] = harness.metrics(output)
        return fastest(workload, runs)

    def transformers():
        command = [sys.executable, "-m", "benchmarks.transformers_peer", folder, f"--steps={workload.steps}"]
        command += ["--sequences", *sizes, f"--device={machine.device}", "--compile", "--eager-too"]
        runs = {True: {}, False: {}}
        for text in machine.run(command, 400, PYTHONPATH=str(BUNDLE)).splitlines():
            if text.startswith("{"):
                line = json.loads(text)
                runs[line["compiled"]].setdefault(line["sequences"], []).append(line)
        return fastest(workload, runs[True]), fastest(workload, runs[False])

    ours = sluice(sizes)
    last = ours[2][-1]

    def show(name, result, devices=1):
        rate, size, lines = result
        # All sides do the same arithmetic, so Sluice's own figure gives the MFU of any rate.
        mfu = f"{last['mfu'] * rate / last['tokens_per_s'] / devices:6.1%}" if "mfu" in last else "unknown"
        print(
            f"  {name:22}{rate:10,.0f} tokens/s  MFU {mfu}  {max(lines[-1]['peak_memory_bytes']) / 2**30:5.1f} GiB"
            f"  microbatches of {size} x {workload.shape.length}  Sluice is {ours[0] / rate:.2f}x",
            flush=True,
        )
        # Each side draws its own adapter, which has no effect before the first step.
        steps = 1 if workload.lora_rank else workload.steps
        gaps = [abs(a["loss"] - b["loss"]) for a, b in zip(lines[:steps], ours[2][:steps], strict=True)]
        assert all(gap <= LOSS_TOLERANCE for gap in gaps), f"the losses of {name} differ from Sluice's by {gaps}"

    show("Sluice", ours)
    command = [DEVICE_TEST, "--profile", *settings(ours[1]), f"train.device={machine.device}"]
    costliest = [line for line in machine.run(command, 120).splitlines() if " calls " in line]
    assert len(costliest) > 1, "the profiler saw no kernel"
    print("  Its costliest kernels:", *costliest[: 1 + 10], sep="\n    ", flush=True)
    if machine.gpus > 1:
        ranks = min(machine.gpus, 8)
        show(f"Sluice on {ranks} GPUs", sluice([1], ranks), ranks)
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        raise NotRunError("this Python lacks transformers or peft, so there is no peer")
    compiled, eager = transformers()
    show("transformers, compiled", compiled)
    show("transformers, eager", eager)


def snapshots(workload, machine, folder):
    """How long a snapshot stands the job still, and how soon a killed job trains again. It never fails for a time."""
    job, output = workloads.write_job(workload, folder), folder / "out"
    command = [BUNDLE / "cli/sluice", "worker", job, "train.steps=1000000", "failure.snapshot_every=1"]

    def arrival(process, step):
        while harness.steps_logged(output) < step:
            assert process.poll() is None, process.stderr.read()
            with machine.limited(0):
                time.sleep(0.005)
        return time.monotonic()

    try:
        with machine.workers(command, 1) as [process]:
            times = [arrival(process, step) for step in range(1, 7)]
        first, killed = harness.metrics(output), time.monotonic()
        with machine.workers(command, 1) as [process]:
            again = arrival(process, len(first) + 1) - killed
    finally:
        for marker in output.glob("snapshots.id"):
            shutil.rmtree(f"/dev/shm/sluice-{os.getuid()}-{marker.read_text().split()[0]}")
    assert harness.metrics(output)[:4] == first[:4], "the job did not go on from its snapshot"
    stalls = [times[i] - times[i - 1] - first[i]["step_ms"] / 1000 for i in range(1, len(times))]
    return (
        f"each takes {statistics.median(stalls[2:]):.2f} s, and the first two {stalls[0]:.2f} and {stalls[1]:.2f} s;"
        f" a killed job has taken a new step after {again:.1f} s"
    )
