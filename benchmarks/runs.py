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

from benchmarks import blas, peer, workloads

RUN_TIMEOUT_S = 1800
ALLOCATORS = {
    "glibc": {},
    # What Sluice's worker asks of glibc, and huge pages.
    "glibc tuned": {
        "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8589934592:glibc.malloc.hugetlb=1"
    },
    "tcmalloc": {"LD_PRELOAD": str((blas.LIBRARIES / "libtcmalloc_minimal.so").resolve(strict=True))},
    "mimalloc": {"LD_PRELOAD": str((blas.LIBRARIES / "libmimalloc.so").resolve(strict=True))},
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
class TransformersSettings:
    sequences: int  # in a microbatch
    allocator: str = "glibc"
    compiled: bool = False
    experts: str = ""  # the experts_implementation of a model that has experts

    def __str__(self) -> str:
        words = [f"microbatches of {self.sequences}", self.allocator, self.experts, "compiled" * self.compiled]
        return ", ".join(filter(None, words))


Settings = PeerSettings | TransformersSettings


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
    def __init__(self, name: str, workload: workloads.Workload, folder: pathlib.Path, peer_blas: str) -> None:
        self.name = name
        self.folder = folder
        self.workload = workload
        self.peer_blas = peer_blas
        self.job = workloads.write_job(workload, folder)
        if workload.lora_rank:
            # So that the peers start from the same adapter.
            nothing = [
                "train.steps=1",
                "train.batch_size=1",
                "data.sequence_length=1",
                "optimizer.lr=0",
                "train.device=cpu",
            ]
            subprocess.run(["cli/sluice", "run", self.job, *nothing], check=True, stdout=subprocess.DEVNULL)
            (folder / "out/model").rename(folder / "adapter")
            shutil.rmtree(folder / "out")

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

    def python(self, steps: int) -> Run:
        """The workload's `transformers` model through sluice.Pipeline. Its own operations get the peer's BLAS."""
        script = ["benchmarks/python_rank.py", str(self.folder), f"--steps={steps}"]
        settings = [f"parallel.pipeline={peer.RANKS}", "train.threads=1", "train.device=cpu"]
        environment = os.environ | {"LD_PRELOAD": blas.preload(self.peer_blas)}
        command = [sys.executable, "-m", "sluice", "run", *script, *settings]
        return self._parse(subprocess.check_output(command, text=True, env=environment, timeout=RUN_TIMEOUT_S), {})

    def peer(self, steps: int, settings: Settings) -> Run:
        common = [str(self.folder), f"--steps={steps}", *["--compile"] * settings.compiled]
        if isinstance(settings, TransformersSettings):
            threads = peer.RANKS
            commands = [
                [
                    "benchmarks.transformers_peer",
                    *common,
                    f"--sequences={settings.sequences}",
                    f"--experts={settings.experts}",
                ]
            ]
        else:
            threads = 1
            (self.folder / "store").unlink(missing_ok=True)
            common += [
                f"--schedule={settings.schedule}",
                "--split",
                *map(str, settings.split),
                *["--pin"] * settings.pinned,
            ]
            commands = [
                ["benchmarks.peer", *common, f"--rank={rank}"] for rank in set(peer.PLACEMENTS[settings.schedule])
            ]
        environment = (
            os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)} | ALLOCATORS[settings.allocator]
        )
        environment["LD_PRELOAD"] = f"{environment.get('LD_PRELOAD', '')} {blas.preload(self.peer_blas)}"
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        with contextlib.ExitStack() as stack:
            ranks = []
            for command in commands:
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, env=environment
                    )
                )
                stack.callback(ranks[-1].kill)
            output = "".join(process.communicate(timeout=RUN_TIMEOUT_S)[0] for process in ranks)
        if any(process.returncode for process in ranks):
            raise PeerError(f"the peer failed with {settings}")
        return self._parse(output, {})
