"""The engine's own AdamW, and the bridge to any optimizer of `torch.optim`."""

import dataclasses
import io
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from sluice.errors import InputError
from sluice.replay.state import as_parameter


@dataclasses.dataclass(frozen=True)
class AdamW:
    """The engine's fused AdamW. Its fields are the config's `optimizer` keys.

    Weight decay applies to parameters of two or more dimensions. A decaying `lr_schedule` needs `total_steps`.
    """

    lr: float = 3e-4
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    warmup_steps: int = 0
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    total_steps: int | None = None
    min_lr: float = 0.0

    def settings(self) -> dict[str, object]:
        fields = dataclasses.asdict(self)
        return {"train.steps": fields.pop("total_steps")} | {f"optimizer.{key}": value for key, value in fields.items()}


class Parameters(list[Tensor]):
    """The parameters that one rank updates, in the model's order."""

    def __init__(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        self.names = list(names)

    def named(self) -> Iterator[tuple[str, Tensor]]:
        return zip(self.names, self, strict=True)


OptimizerFactory = Callable[[Parameters], Optimizer | Sequence[Optimizer]]
SchedulerFactory = Callable[[Optimizer], LRScheduler]


class TorchOptimizer:
    """An ExternalOptimizer of optimizer/external_optimizer.h.

    A checkpoint has each parameter's state tensors as slots. One more slot has all else that belongs to the parameter:
    its other state, its group's settings and its scheduler's state. So it resumes on whichever rank gets the parameter.
    """

    def __init__(self, make: OptimizerFactory, schedule: SchedulerFactory | None) -> None:
        self.optimizers: list[Optimizer] = []
        self.schedulers: dict[Optimizer, LRScheduler] = {}
        # The parameters that have a gradient in this step. The others are left alone, as PyTorch leaves them.
        self.reached: set[str] = set()
        self._make, self._schedule = make, schedule
        self._parameters = Parameters([], [])
        self._homes: dict[str, Optimizer] = {}

    def start(self, names: list[str], weights: list[Tensor]) -> None:
        self._parameters = Parameters(names, [as_parameter(weight) for weight in weights])
        made = self._make(Parameters(names, weights)) if names else []
        self.optimizers = list(made) if isinstance(made, list | tuple) else [made]  # type: ignore[list-item]
        if not all(isinstance(each, Optimizer) for each in self.optimizers):
            raise InputError("optimizer must return a torch.optim.Optimizer, or a list of them")
        known = {id(weight): name for name, weight in self._parameters.named()}
        for optimizer in self.optimizers:
            for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
                if id(tensor) not in known:
                    raise InputError("optimizer must use the parameters that it is given, and not the model's own")
                self._homes[known[id(tensor)]] = optimizer
        if self._schedule is not None:
            self.schedulers = {optimizer: self._schedule(optimizer) for optimizer in self.optimizers}

    def learning_rate(self) -> float:
        """That of the first group that has parameters, or NaN."""
        groups = (group for each in self.optimizers for group in each.param_groups if group["params"])
        return next((float(group.get("lr") or 0) for group in groups), math.nan)

    def step(self) -> None:
        for name, weight in self._parameters.named():
            if name not in self.reached:
                weight.grad = None
        for optimizer in self.optimizers:
            optimizer.step()
        for scheduler in self.schedulers.values():
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def signature(self, name: str) -> str:
        return f"{type(self._homes[name]).__name__} settings" if name in self._homes else "absent optimizer"

    def save(self) -> list[dict[str, Tensor]]:
        states: dict[int, dict[str, Tensor]] = {}
        names = {id(weight): name for name, weight in self._parameters.named()}
        for optimizer in self.optimizers:
            saved = optimizer.state_dict()
            scheduler = self.schedulers[optimizer].state_dict() if self.schedulers else None
            for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                settings = {key: value for key, value in packed.items() if key not in ("params", "param_names")}
                for weight, index in zip(group["params"], packed["params"], strict=True):
                    state = saved["state"].get(index, {})
                    slots = {key: value.detach() for key, value in state.items() if _is_slot(key, value)}
                    rest = {key: value for key, value in state.items() if key not in slots}
                    blob = _pack({"state": rest, "group": settings, "scheduler": scheduler})
                    states[id(weight)] = slots | {self.signature(names[id(weight)]): blob}
        return [states.get(id(weight), {self.signature(name): _pack({})}) for name, weight in self._parameters.named()]

    def restore(self, states: list[dict[str, Tensor]]) -> None:
        by_weight = {
            id(weight): (state, _unpack(state.pop(self.signature(name))))
            for (name, weight), state in zip(self._parameters.named(), states, strict=True)
            if self.signature(name) in state
        }
        for optimizer in self.optimizers:
            optimizer.state.clear()
            loaded = optimizer.state_dict()
            scheduler = None
            for group, packed in zip(optimizer.param_groups, loaded["param_groups"], strict=True):
                for weight, index in zip(group["params"], packed["params"], strict=True):
                    slots, rest = by_weight.get(id(weight), ({}, {"state": {}, "group": {}, "scheduler": None}))
                    packed.update(rest["group"])
                    scheduler = rest["scheduler"] or scheduler
                    if slots or rest["state"]:
                        loaded["state"][index] = slots | rest["state"]
            if scheduler is not None and self.schedulers:
                self.schedulers[optimizer].load_state_dict(scheduler)
            optimizer.load_state_dict(loaded)


def _is_slot(key: object, value: object) -> bool:
    return isinstance(key, str) and type(value) is Tensor and value.ndim > 0 and value.layout == torch.strided


def serialize(value: Any, what: str) -> bytes:
    """Refuses what could be read back only by running code from the checkpoint."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        deserialize(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InputError(f"{what} may hold only tensors, numbers, strings and containers of them: {error}") from None
    return stream.getvalue()


def deserialize(data: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _pack(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(serialize(value, "the state of an optimizer or scheduler")), dtype=torch.uint8)


def _unpack(blob: Tensor) -> Any:
    return deserialize(bytes(blob.tolist()))
