"""Tokens/s and MFU of GPT-2, for Sluice and for PyTorch on one device, in float32 and with bf16 products."""

import statistics
import time

import torch

from benchmarks import torch_gpt2, workloads
from tests import harness
from tests.gpu_check.machine import BUNDLE

WORKLOADS = {
    "cuda": workloads.Workload(torch_gpt2.Shape(12, 768, 12, 50257, 1024), 8, 2, warm_up_steps=3, timed_steps=7),
    "cpu": workloads.Workload(torch_gpt2.Shape(2, 128, 4, 1024, 128), 8, 2, warm_up_steps=3, timed_steps=7),
}
# By train.precision: the dtype of the products, and how far a loss may be from eager PyTorch's in the same.
PRECISIONS = {"fp32": (torch.float32, 1e-3), "bf16": (torch.bfloat16, 2e-2)}


def peak_flops(device, dtype):
    """The best rate of a large matrix product."""
    size = 8192 if device == "cuda" else 1024
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def pytorch_steps(workload, folder, device, dtype, compiled):
    shape = workload.shape
    model = torch_gpt2.load_layers(shape, range(shape.layers), folder / "model/model.safetensors").to(device)
    optimizer = workloads.make_optimizer(list(model.parameters()))

    def loss_of(rows):
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return torch_gpt2.loss(model(rows[:, :-1]), rows[:, 1:]) / workload.microbatches

    forward = torch.compile(loss_of) if compiled else loss_of
    for batch in workloads.read_batches(workload, folder):
        start = time.perf_counter()
        losses = []
        for rows in batch.to(device).chunk(workload.microbatches):
            loss = forward(rows.clone())
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        yield {"loss": torch.stack(losses).sum().item(), "step_ms": 1000 * (time.perf_counter() - start)}


def compare(precision, machine, folder):
    """Returns a table. It fails if the losses disagree, never for a time."""
    workload = WORKLOADS[machine.device]
    dtype, tolerance = PRECISIONS[precision]
    job = workloads.write_job(workload, folder)
    runs = {}
    for ranks in sorted({1, min(machine.gpus, 8) or 2}):
        machine.run_job([BUNDLE / "cli/sluice", "worker", job, f"train.precision={precision}"], ranks)
        runs[f"Sluice on {ranks}", ranks] = harness.metrics(folder / "out")
    torch.set_num_threads(1)
    for name, compiled in (("PyTorch eager", False), ("PyTorch compiled", True)):
        runs[name, 1] = list(pytorch_steps(workload, folder, machine.device, dtype, compiled))

    def tokens_per_s(steps):
        return (
            1000 * workload.tokens_per_step / statistics.median(s["step_ms"] for s in steps[workload.warm_up_steps :])
        )

    peak = peak_flops(machine.device, dtype)
    eager = runs["PyTorch eager", 1]
    lines = [f"MFU is of a measured {precision} peak of {peak / 1e12:.3g} TFLOP/s for each device"]
    for (name, devices), steps in runs.items():
        gaps = [abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(steps, eager, strict=True)]
        assert all(gap <= tolerance for gap in gaps), f"the losses of {name} differ from eager's by {gaps}"
        rate = tokens_per_s(steps)
        mfu = 6 * sum(workload.shape.multiply_adds()) * rate / (peak * devices)
        lines.append(f"  {name:18}{rate:10,.0f} tokens/s  MFU {mfu:6.1%}  {rate / tokens_per_s(eager):5.2f} of eager")
    return "\n".join(lines)
