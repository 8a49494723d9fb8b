"""The checks that have a right answer. Each takes the machine and a folder of its own, and raises if it fails."""

import dataclasses
import functools
import json
import pathlib
import re
import sys
import sysconfig
import time

import torch

from benchmarks import llama_shape, tensor_file, torch_gpt2, workloads
from tests import harness
from tests.gpu_check.machine import BUNDLE, DEVICE_TEST, TORCH, NotRunError

WORKLOAD = workloads.Workload(torch_gpt2.Shape(4, 64, 4, 101, 32), 5, 2, warm_up_steps=0, timed_steps=1)
# By name: the number of ranks, and the settings.
LAYOUTS = {
    "one rank": (1, []),
    "gpipe": (2, ["schedule.kind=gpipe", "schedule.recompute=true"]),
    "planned": (2, []),
    "zbv": (2, ["schedule.kind=zbv"]),
    "1f1b": (4, ["schedule.kind=1f1b"]),
    "interleaved": (2, ["schedule.kind=interleaved"]),
    "data 2 with ZeRO, tensor 2": (4, ["parallel.data=2", "parallel.tensor=2", "optimizer.shard=true"]),
}
SAVINGS = {
    "plain": [],
    "QLoRA, recomputed": ["lora.rank=8", "model.quantize=nf4", "schedule.recompute=true"],
    "offloaded": ["schedule.kind=gpipe", "schedule.offload=true", "optimizer.offload=true"],
}
ENDLESS = ["train.steps=1000000", "optimizer.lr=0"]
# The most that a case of device_test starts.
CASE_RANKS = 8


def libraries(machine, _):
    """Ours come from the bundle and PyTorch's from this Python, whatever else the machine has."""
    loaded = dict(re.findall(r"(lib[\w+-]+)\.so\S* => (.*)", machine.run(["ldd", DEVICE_TEST], 60)))
    assert "not found" not in loaded.values(), loaded
    folders = dict.fromkeys(["libgrpc", "libhwy", "libprotobuf", "libstdc++", "libucp"], BUNDLE)
    folders |= dict.fromkeys(["libnccl", "libnvrtc-builtins", "libtorch_cuda"], TORCH.parent)
    for name, folder in folders.items():
        assert pathlib.Path(loaded[name].split(" (")[0]).resolve().is_relative_to(folder.resolve()), loaded[name]


def kernels(precision, machine, _):
    """`sluice bench kernels` checks its own values. Only bf16 on a GPU runs at full size, for its times."""
    size = [] if machine.gpus and precision == "bf16" else [f"--tokens={256 if machine.gpus else 8}"]
    command = [BUNDLE / "cli/sluice", "bench", "kernels", f"--device={machine.device}", f"--precision={precision}"]
    table = machine.run([*command, *size], 120)
    return table if precision == "bf16" else None


def case(name, machine, folder):
    variables = {"SLUICE_TEST_DEVICE": machine.device, "TEST_TMPDIR": f"{folder}/"}
    if machine.shares_gpus(CASE_RANKS):
        variables |= {"SLUICE_TEST_SHARE_GPU": "1", "NCCL_NET": "Socket"}
    printed = machine.run([DEVICE_TEST, f"--gtest_filter={name}"], 300, **variables)
    assert "PASSED  ] 1 test" in printed
    assert "do not match their reference" not in printed, printed


def gradients(ranks, settings, machine, folder):
    """Against plain PyTorch in double precision."""
    job = workloads.write_job(WORKLOAD, folder)
    worker = [DEVICE_TEST, "--gradients"]
    machine.run_job([*worker, job, "train.precision=fp32", *settings], ranks)
    shape = WORKLOAD.shape
    model = torch_gpt2.load_layers(shape, range(shape.layers), folder / "model/model.safetensors").double()
    rows = workloads.read_batches(WORKLOAD, folder)[0]
    torch_gpt2.loss(model(rows[:, :-1]), rows[:, 1:]).backward()
    actual = tensor_file.read(folder / "out/gradients.safetensors")
    torch.testing.assert_close(actual, torch_gpt2.gradients(model), rtol=1e-4, atol=1e-6, check_dtype=False)


def verify(machine, folder):
    machine.run_job([BUNDLE / "cli/sluice", "verify", workloads.write_job(WORKLOAD, folder)], 2)


def kill(victim, machine, folder):
    """The others end by themselves, and name the rank that was killed."""
    job = workloads.write_job(WORKLOAD, folder)
    with machine.workers([BUNDLE / "cli/sluice", "worker", job, *ENDLESS, "failure.max_restarts=0"], 3) as ranks:
        metrics = folder / "out/metrics.jsonl"
        harness.wait_until(lambda: (metrics.exists() and metrics.stat().st_size) or ranks[0].poll() is not None)
        ranks.pop(victim).kill()
        start = time.monotonic()
        for code, error in map(harness.finish, ranks):
            assert code == 1, error
            assert re.search(rf"sluice: rank {victim} .* died", error), error
        return f"the others ended after {time.monotonic() - start:.1f} s"


def recovery(machine, folder):
    """Three ranks lose rank 0, and two go on from a snapshot, to the bit."""
    job = workloads.write_job(WORKLOAD, folder)
    command = [
        BUNDLE / "cli/sluice",
        "worker",
        job,
        "train.steps=40",
        "train.deterministic=true",
        "train.precision=bf16",
    ]
    machine.run_job([*command, f"output={folder}/calm"], 1)
    with machine.workers([*command, "failure.snapshot_every=1", "failure.min_ranks=2"], 3) as ranks:
        harness.wait_until(lambda: harness.steps_logged(folder / "out") >= 5 or ranks[0].poll() is not None)
        ranks.pop(0).kill()
        for code, error in map(harness.finish, ranks):
            assert (code, "; restart 1 of 3" in error) == (0, True), error
    depths = [len(line["idle_fraction"]) for line in harness.metrics(folder / "out")]
    assert (depths[3], depths[-1]) == (3, 2), depths
    assert harness.weights(folder / "out") == harness.weights(folder / "calm")


def doctor(machine, _):
    return machine.run([BUNDLE / "cli/sluice", "doctor", f"--device={machine.device}"], 240)


def resume(machine, folder):
    """On another layout, to the bit."""
    job = workloads.write_job(WORKLOAD, folder)
    command = [BUNDLE / "cli/sluice", "worker", job, "parallel.data=2", "parallel.tensor=2", "train.deterministic=true"]
    machine.run_job([*command, "train.steps=6", f"output={folder}/whole"], 4)
    machine.run_job([*command, "train.steps=3", "checkpoint.every=2", "optimizer.shard=true"], 4)
    machine.run_job([*command, "train.steps=6", "schedule.kind=zbv"], 8)
    assert harness.weights(folder / "out") == harness.weights(folder / "whole")


def memory(settings, machine, folder):
    """The planner's prediction against the allocator's peak, in bf16."""
    shape = dataclasses.replace(llama_shape.SMOLLM2_135M, blocks=8, length=1024 if machine.gpus else 16)
    job = workloads.write_job(workloads.Workload(shape, 6, 1, 1, 1, precision="bf16"), folder)
    machine.run_job([BUNDLE / "cli/sluice", "worker", job, *settings], 1)
    predicted = json.loads((folder / "out/plan.json").read_text())["peak_memory_bytes"]
    [measured] = harness.metrics(folder / "out")[-1]["peak_memory_bytes"]
    assert abs(predicted / measured - 1) < 0.1, (predicted, measured)
    return f"predicted {predicted / measured:.3f} of {measured >> 20} MiB"


def bench(machine, folder):
    """`sluice bench comm` checks its own values."""
    command = [BUNDLE / "cli/sluice", "bench", "comm", "--sizes=1KiB,4MiB", f"--folder={folder}"]
    machine.run_job(command, 2, device_flag="--device")


def python(machine, folder):
    """The Python package, on a model of plain PyTorch."""
    # Python would load the system's older copies of these first. An installed package gives its own private names.
    ours = " ".join(str(BUNDLE / "lib" / name) for name in ("libstdc++.so.6", "libcrypto.so.3", "libssl.so.3"))
    variables = {"PYTHONPATH": str(BUNDLE / "python"), "LD_PRELOAD": ours}
    release = sysconfig.get_python_version()
    if (BUNDLE / "python/release.txt").read_text().strip() != release:
        raise NotRunError(f"the bundle is for another Python; make it with SLUICE_PYTHON_RELEASE={release}")
    script = [sys.executable, BUNDLE / "tests/python/device_cases.py", machine.device, folder]
    machine.run_job(["env", *(f"{name}={value}" for name, value in variables.items()), *script], 2)


def checks(machine):
    found = {"libraries": libraries, "bench comm": bench, "verify": verify, "resume": resume, "python": python}
    found |= {"recovery": recovery, "doctor": doctor}
    found |= {f"kernels in {name}": functools.partial(kernels, name) for name in ("bf16", "fp16", "fp32")}
    for line in machine.run([DEVICE_TEST, "--gtest_list_tests"], 120).splitlines():
        if not line.startswith(" "):
            suite = line.split()[0]
        else:
            found[suite + line.split()[0]] = functools.partial(case, suite + line.split()[0])
    found |= {f"gradients, {name}": functools.partial(gradients, *layout) for name, layout in LAYOUTS.items()}
    found |= {f"memory, {name}": functools.partial(memory, settings) for name, settings in SAVINGS.items()}
    return found | {f"kill rank {victim}": functools.partial(kill, victim) for victim in (0, 1)}
