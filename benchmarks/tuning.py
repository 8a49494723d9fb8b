"""Finds the peer's best settings for a workload, one kind of setting at a time."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable

from benchmarks import peer, runs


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


def tune(runner: runs.Runner) -> runs.PeerSettings:
    times: dict[runs.PeerSettings, list[float]] = {}

    def measure(settings: runs.PeerSettings) -> float:
        try:
            step_ms = runner.peer(runner.workload.brief_steps, settings).step_ms
        except runs.PeerError:
            # Not every schedule works under torch.compile.
            if not settings.compiled:
                raise
            step_ms = math.inf
        print(f"  {runner.name}: peer with {settings}: {step_ms:.1f} ms", flush=True)
        times.setdefault(settings, []).append(step_ms)
        return statistics.mean(times[settings])

    def ranking(candidates: Iterable[runs.PeerSettings]) -> list[runs.PeerSettings]:
        """Times those that are new, and returns all so far, the fastest first."""
        for settings in candidates:
            if settings not in times:
                measure(settings)
        return sorted(times, key=times.__getitem__)

    costs = runner.workload.shape.multiply_adds()
    splits = {name: balanced_split(costs, ranks) for name, ranks in peer.PLACEMENTS.items() if name != peer.ALONE}
    best = ranking(runs.PeerSettings("1F1B", splits["1F1B"], allocator=name) for name in runs.ALLOCATORS)[0]
    best = ranking(dataclasses.replace(best, schedule=name, split=split) for name, split in splits.items())[0]
    while (better := ranking(neighbours(best))[0]) != best:
        best = better
    whole_backward = next(each for each in ranking([]) if each.schedule.endswith(("1F1B", "GPipe")))
    finalists = ranking(dataclasses.replace(each, compiled=True) for each in (best, whole_backward))[:3]
    # One lucky run should not decide, so these run again.
    return min(finalists, key=measure)
