"""Runs either engine on a workload, and reads back its steps."""

import contextlib
import dataclasses
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys

from benchmarks import peer, workloads

RUN_TIMEOUT_S = 1800
LIBRARIES = pathlib.Path("../sluice_allocators/lib")
ALLOCATORS = {
    "glibc": {},
    # What Sluice's worker asks of glibc, and huge pages.
    "glibc tuned": {
        "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8589934592:glibc.malloc.hugetlb=1"
    },
    "tcmalloc": {"LD_PRELOAD": str((LIBRARIES / "libtcmalloc_minimal.so").resolve(strict=True))},
    "mimalloc": {"LD_PRELOAD": str((LIBRARIES / "libmimalloc.so").resolve(strict=True))},
}


@dataclasses.dataclass(frozen=True)
class PeerSettings:
    schedule: str
    split: tuple[int, ...]
    pinned: bool = True
    allocator: str = "glibc"
    compiled: bool = False

    def __str__(self) -> str:
        flags = ["unpinned"] * (not self.pinned) + ["compiled"] * self.compiled
        return ", ".join([f"{self.schedule} {list(self.split)}", self.allocator, *flags])


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    # Medians after warm-up.
    step_ms: float
    idle_fraction: float  # of the rank that idles most
    # Of the rank that holds most.
    peak_memory_bytes: int
    # Sluice's plan.json.
    plan: dict[str, float]


class PeerError(Exception):
    pass


class Runner:
    def __init__(self, name: str, folder: pathlib.Path) -> None:
        self.name = name
        self.folder = folder
        self.workload = workloads.WORKLOADS[name]
        self.job = workloads.write_job(self.workload, folder)

    def _parse(self, text: str, plan: dict[str, float]) -> Run:
        lines = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
        steps = [line for line in lines if "loss" in line]
        timed = steps[self.workload.warm_up_steps :]
        return Run(
            [step["loss"] for step in steps],
            statistics.median(step["step_ms"] for step in timed),
            statistics.median(max(step.get("idle_fraction", [0])) for step in timed),
            max(size for line in lines for size in line.get("peak_memory_bytes", [])),
            plan,
        )

    def sluice(self, steps: int, ranks: int = peer.RANKS, threads: int = 1) -> Run:
        settings = [
            f"train.steps={steps}",
            f"parallel.pipeline={ranks}",
            f"train.threads={threads}",
            "train.device=cpu",
        ]
        subprocess.run(
            ["cli/sluice", "run", self.job, *settings], check=True, stdout=subprocess.DEVNULL, timeout=RUN_TIMEOUT_S
        )
        plan = self.folder / "out/plan.json"
        run = self._parse(
            (self.folder / "out/metrics.jsonl").read_text(), json.loads(plan.read_text()) if plan.exists() else {}
        )
        shutil.rmtree(self.folder / "out")
        return run

    def peer(self, steps: int, settings: PeerSettings) -> Run:
        (self.folder / "store").unlink(missing_ok=True)
        command = [sys.executable, "-m", "benchmarks.peer", self.name, str(self.folder), f"--steps={steps}"]
        command += [f"--schedule={settings.schedule}", "--split", *map(str, settings.split)]
        command += ["--pin"] * settings.pinned + ["--compile"] * settings.compiled
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | ALLOCATORS[settings.allocator]
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank in set(peer.PLACEMENTS[settings.schedule]):
                ranks.append(
                    subprocess.Popen([*command, f"--rank={rank}"], stdout=subprocess.PIPE, text=True, env=environment)
                )
                stack.callback(ranks[-1].kill)
            output = "".join(process.communicate(timeout=RUN_TIMEOUT_S)[0] for process in ranks)
        if any(process.returncode for process in ranks):
            raise PeerError(f"the peer failed with {settings}")
        return self._parse(output, {})
