"""A client for a job that was started with --serve. docs/driver.md describes the calls."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

from torch import Tensor

from sluice import settings
from sluice.errors import InputError
from sluice.extension import native
from sluice.generation import Completion, Options, Prompt, Request, Seeds, Tokens
from sluice.optimizers import AdamW
from sluice.rank import interruptibly
from sluice.results import Evaluation, StepResult


class Driver:
    """Controls a served job from one process, with tensors in and out. It takes over from any earlier driver."""

    def __init__(
        self, folder: str | os.PathLike[str] = "", *, address: str = "", token: str = "", patience: float = 60
    ) -> None:
        """`folder` is the job's output. `patience` is the seconds to keep trying a job that does not answer."""
        self._native = interruptibly(lambda: native.Driver(os.fspath(folder), address, token, patience))
        self._interrupted = False
        self._seeds = Seeds()
        # The shape of each parameter and buffer, by name.
        self.parameters = {name: tuple(shape) for name, shape, _ in self._native.parameters()}

    @property
    def steps(self) -> int:
        return self._native.steps

    def init_optimizer(self, optimizer: AdamW | Mapping[str, object], clip_norm: float | None = 1.0) -> None:
        """Starts a new optimizer. A mapping has the config's `optimizer` keys, such as {"kind": "sgd", "lr": 0.1}."""
        own = (
            optimizer.settings()
            if isinstance(optimizer, AdamW)
            else {f"optimizer.{k}": v for k, v in optimizer.items()}
        )
        self._call("init_optimizer", settings.as_arguments({"optimizer.clip_norm": clip_norm or 0} | own))

    def set_learning_rate(self, lr: float) -> None:
        self._call("set_learning_rate", lr)

    def forward_backward(
        self,
        input: Any,
        target: Any = None,
        weights: Tensor | None = None,
        *,
        advantages: Tensor | None = None,
        old_log_probabilities: Tensor | None = None,
        reference_log_probabilities: Tensor | None = None,
        clip: float | tuple[float, float] = 0.2,
        kl: float = 0.0,
        reduction: Literal["mean", "sum"] = "mean",
        microbatches: int = 0,
        more_before_step: bool = False,
    ) -> Evaluation:
        """Adds the batch's gradients to those since the last `step`. `weights` has a loss weight for each target.

        `advantages`, one for each target or for each row, make a language model's loss the clipped one of PPO and GRPO.
        """
        if reduction not in ("mean", "sum"):
            raise InputError(f'reduction must be "mean" or "sum", not {reduction!r}')
        if advantages is None and kl:
            raise InputError("kl is for the clipped loss, which needs advantages")
        rows = len(target) if isinstance(target, Tensor) and target.ndim == 2 else None
        if advantages is not None and advantages.shape in ((rows,), (rows, 1)):
            advantages = advantages.reshape(-1, 1).expand_as(target)
        entries = [(input, target, weights, advantages, old_log_probabilities, reference_log_probabilities)]
        low, high = clip if isinstance(clip, tuple | list) else (clip, clip)
        return Evaluation(
            *self._call(
                "forward_backward", entries, microbatches, more_before_step, reduction == "sum", (low, high, kl)
            )
        )

    def forward(
        self,
        input: Any,
        target: Any = None,
        weights: Tensor | None = None,
        *,
        microbatches: int = 0,
        adapters: bool = True,
    ) -> Evaluation:
        """Without dropout or gradients. A language model's output is each target's log-probability.

        `adapters=False` leaves out the model's LoRA adapter.
        """
        entries = [(input, target, weights, None, None, None)]
        (total, weight), outputs = self._call("forward", entries, microbatches, target is not None, adapters)
        return Evaluation(total, weight, outputs[0])

    def generate(self, prompts: Iterable[Tokens | Prompt], **options: Unpack[Options]) -> list[Completion]:
        """Samples from the job's present weights. Returns each prompt's samples in order."""
        request = Request(prompts, **options).prepared(self._seeds.next(self.steps))
        return request.completions(self._call("generate", request))

    def step(self, metrics: Mapping[str, float] | None = None) -> StepResult:
        """`metrics` are numbers of the caller's own, such as a mean reward, which the job logs with the step's."""
        return StepResult.of(self._call("step", {name: float(value) for name, value in (metrics or {}).items()}))

    def zero_grad(self) -> None:
        self._call("zero_gradients")

    def parameter(self, name: str) -> Tensor:
        tensor: Tensor = self._call("fetch_parameter", name)
        return tensor

    def gradient(self, name: str) -> Tensor | None:
        """What `step` would use before clipping, or None for a parameter that is not trained."""
        tensor: Tensor | None = self._call("fetch_gradient", name)
        return tensor

    def save(self) -> None:
        """Writes a checkpoint to the job's output folder."""
        self._call("save")

    def load(self, step: int | None = None) -> None:
        """Goes back to the checkpoint of `step`, or to the newest."""
        self._call("load", step)

    def finish(self) -> None:
        """Makes the job export its model and end."""
        self._call("finish")

    def _call(self, method: str, *args: Any) -> Any:
        if self._interrupted:
            raise InputError("an earlier call was interrupted and may still be running, so connect a new Driver")
        try:
            return interruptibly(lambda: getattr(self._native, method)(*args))
        except KeyboardInterrupt:
            self._interrupted = True
            raise
