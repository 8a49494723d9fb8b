"""Finds the peer's best settings for a workload, one kind of setting at a time."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable
from typing import Generic, TypeVar

from benchmarks import peer, runs

Settings = TypeVar("Settings", runs.PeerSettings, runs.TransformersSettings)


def balanced_split(costs: list[int], placement: tuple[int, ...]) -> tuple[int, ...]:
    """The split that best evens out the arithmetic of the ranks and of the stages."""

    def unevenness(bounds: tuple[int, ...]) -> int:
        stages = [sum(costs[first:end]) for first, end in itertools.pairwise(bounds)]
        ranks = [sum(c for c, holder in zip(stages, placement, strict=True) if holder == r) for r in set(placement)]
        return max(ranks) + max(stages)

    cuts = itertools.combinations(range(1, len(costs)), len(placement) - 1)
    best = min(((0, *each, len(costs)) for each in cuts), key=unevenness)
    return tuple(end - first for first, end in itertools.pairwise(best))


def neighbours(settings: runs.PeerSettings) -> list[runs.PeerSettings]:
    """Those with one cut moved by one layer, and the one with the other pinning."""
    s = settings.split
    moved = [(*s[:cut], s[cut] + by, s[cut + 1] - by, *s[cut + 2 :]) for cut in range(len(s) - 1) for by in (-1, 1)]
    return [
        *(dataclasses.replace(settings, split=each) for each in moved if min(each) > 0),
        dataclasses.replace(settings, pinned=not settings.pinned),
    ]


class Search(Generic[Settings]):
    def __init__(self, runner: runs.Runner) -> None:
        self.runner = runner
        self.times: dict[Settings, list[float]] = {}

    def measure(self, settings: Settings) -> float:
        try:
            step_ms = self.runner.peer(self.runner.workload.brief_steps, settings).step_ms
        except runs.PeerError:
            # Not every schedule works under torch.compile, and batched_mm has no backward pass in transformers 5.9.
            if not settings.compiled and getattr(settings, "experts", "") != "batched_mm":
                raise
            step_ms = math.inf
        print(f"  {self.runner.name}: peer with {settings}: {step_ms:.1f} ms", flush=True)
        self.times.setdefault(settings, []).append(step_ms)
        return statistics.mean(self.times[settings])

    def ranking(self, candidates: Iterable[Settings]) -> list[Settings]:
        """Times those that are new, and returns all so far, the fastest first."""
        for settings in candidates:
            if settings not in self.times:
                self.measure(settings)
        return sorted(self.times, key=self.times.__getitem__)


def tune_pipelining(runner: runs.Runner) -> runs.PeerSettings:
    search = Search[runs.PeerSettings](runner)
    costs = runner.workload.shape.multiply_adds()
    splits = {name: balanced_split(costs, ranks) for name, ranks in peer.PLACEMENTS.items() if name != peer.ALONE}
    best = search.ranking(runs.PeerSettings("1F1B", splits["1F1B"], allocator=name) for name in runs.ALLOCATORS)[0]
    best = search.ranking(dataclasses.replace(best, schedule=name, split=split) for name, split in splits.items())[0]
    while (better := search.ranking(neighbours(best))[0]) != best:
        best = better
    whole_backward = next(each for each in search.ranking([]) if each.schedule.endswith(("1F1B", "GPipe")))
    finalists = search.ranking(dataclasses.replace(each, compiled=True) for each in (best, whole_backward))[:3]
    # One lucky run should not decide, so these run again.
    return min(finalists, key=search.measure)


def tune_transformers(runner: runs.Runner) -> runs.TransformersSettings:
    search = Search[runs.TransformersSettings](runner)
    batch = runner.workload.batch_size
    best = runs.TransformersSettings(batch)
    if runner.workload.has_experts:
        # batched_mm copies an expert's weights for each token, so a whole batch would not fit the memory.
        tried = {"eager": batch, "grouped_mm": batch, "batched_mm": 1}
        best = search.ranking(runs.TransformersSettings(size, experts=name) for name, size in tried.items())[0]
    best = search.ranking(dataclasses.replace(best, allocator=name) for name in runs.ALLOCATORS)[0]
    best = search.ranking(dataclasses.replace(best, sequences=size) for size in range(1, batch) if batch % size == 0)[0]
    return min(search.ranking([dataclasses.replace(best, compiled=True)])[:3], key=search.measure)
