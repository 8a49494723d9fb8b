"""Adds to the engine's description of a plan what only the Python side knows."""

import itertools
from typing import Any

from sluice.extension import native
from sluice.replay.program import Program
from sluice.results import Plan

_MOST_NAMES = 3


def describe_plan(described: dict[str, Any], program: Program) -> Plan:
    layering, calls = program.layering, program.trace.calls
    cuts = list(itertools.accumulate(described["split"]))[:-1]
    lines = []
    for stage, layer in enumerate(cuts):
        names = list(dict.fromkeys(calls[output.call].name for output in layering.crossing(layer)))
        shown = ", ".join(names[-_MOST_NAMES:]) + (
            f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        )
        size = native.format_bytes(layering.crossing_bytes(layer))
        lines.append(f"Stage {stage} sends {size} for each microbatch" + (f", from {shown}.\n" if names else ".\n"))
    lines += [f"Some modules cannot be parted: {reason}.\n" for reason in layering.obstacles[:_MOST_NAMES]]
    if peaks := described["peak_memory_bytes"]:
        lines.append(f"Predicted peak memory by rank: {', '.join(map(native.format_bytes, peaks))}.\n")
    return Plan(
        schedule=described["schedule"],
        layers=[layer.name for layer in program.layers],
        split=described["split"],
        stage_ranks=described["stage_ranks"],
        crossing_bytes=[layering.crossing_bytes(layer) for layer in cuts],
        peak_memory_bytes=peaks,
        text="\n".join(part for part in (described["stages"], "".join(lines), described["timeline"]) if part),
        svg=described["svg"],
    )
