"""What a pipeline and a driver report."""

import dataclasses
import math
import os
import pathlib
from typing import Any

from sluice.extension import native


@dataclasses.dataclass(frozen=True)
class StepResult:
    """The same on every rank. `grad_norm` is from before clipping. A step whose gradient is not finite is skipped."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    skipped: bool
    metrics: dict[str, float]

    @staticmethod
    def of(result: native.StepResult) -> "StepResult":
        return StepResult(result.step, result.loss, result.grad_norm, result.lr, result.skipped, result.metrics)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A batch's loss. For the mean over several batches, add up their `total` and their `weight`."""

    total: float
    weight: float
    # The model's output, where it was asked for.
    output: Any = None

    @property
    def loss(self) -> float:
        return self.total / self.weight if self.weight else math.nan


@dataclasses.dataclass(frozen=True)
class Verification:
    """True if the loss and all gradients match. Its text has a row for each."""

    ok: bool
    text: str = dataclasses.field(repr=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Plan:
    """The planner's choice. Its text shows the stages, what crosses each cut, and the schedule."""

    schedule: str
    # The names of the model's layers, how many of them each stage has, and each stage's rank in its pipeline.
    layers: list[str]
    split: list[int]
    stage_ranks: list[int]
    # The bytes that one microbatch of the sample sends over each cut.
    crossing_bytes: list[int]
    # Predicted for each rank in a pipeline, if the layers were measured.
    peak_memory_bytes: list[float] | None
    text: str = dataclasses.field(repr=False)
    svg: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.text

    def _repr_svg_(self) -> str:
        return self.svg

    def draw(self, file: str | os.PathLike[str]) -> None:
        """Writes the schedule as an SVG picture."""
        pathlib.Path(file).write_text(self.svg, encoding="utf-8")
