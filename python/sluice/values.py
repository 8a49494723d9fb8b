"""Gives each parameter and buffer its first value: the model's own, a stored one, or a newly initialised one."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sluice.errors import InputError
from sluice.hf import modeling
from sluice.replay.state import Entry, State

RANDOM = "random"
# The value of a parameter on the meta device during the dry run.
_STAND_IN = 0.01


class Values:
    """Makes one tensor at a time, so that a rank never holds another rank's."""

    def __init__(self, model: nn.Module, weights: str | None, rename: Callable[[str], str] = str) -> None:
        """`weights` is a folder, a file, a hub name or RANDOM. `rename` gives the engine's name for a key."""
        copies = modeling.tied_copies(model)
        self.model = model
        self.state = State(model, lambda keys: rename(min(keys, key=copies.__contains__)))
        self.files = None
        self._weights = weights
        hollow = [entry for entry in self.state.entries.values() if entry.persistent and _own(entry) is None]
        if hollow and weights is None:
            raise InputError(
                f"{hollow[0].keys[0]} is on the meta device. Give weights= a folder or a hub name, or "
                f'"{RANDOM}" to train from scratch. A model that was in a Pipeline before has only that rank\'s part'
            )
        if weights not in (None, RANDOM):
            from sluice.hf.weights import Weights

            self.files = Weights(str(weights), model)

    def missing(self) -> list[str]:
        """The keys of the parameters that the files lack, apart from those of a new adapter."""
        return [
            entry.keys[0]
            for entry in self.state.entries.values()
            if self.files
            and not entry.is_buffer
            and self.files.dtype_of(entry.keys) is None
            and "lora_" not in entry.keys[0]
        ]

    def stand_in(self, entry: Entry) -> Tensor:
        if entry.is_buffer:
            return self.value(entry, zlib.crc32(entry.name.encode()))
        own = _own(entry)
        return torch.tensor(_STAND_IN).expand(entry.absent.shape) if own is None else own

    def value(self, entry: Entry, seed: int) -> Tensor:
        stored = self.files.read(entry.keys) if self.files and entry.persistent else None
        if stored is not None and stored.shape != entry.absent.shape:
            raise InputError(
                f"{self._weights}: {entry.keys[0]} has shape {list(stored.shape)} there, but "
                f"{list(entry.absent.shape)} in the model"
            )
        own = _own(entry) if stored is None else stored
        return self._initialize(entry, seed) if own is None else own.detach()

    def _initialize(self, entry: Entry, seed: int) -> Tensor:
        """Runs the initialisers of the entry's module and of those above it, while all else is on the meta device."""
        # Drawing in fp32 makes the value the same in every precision.
        dtype = torch.float32 if entry.absent.dtype in (torch.bfloat16, torch.float16) else entry.absent.dtype
        unset = math.nan if dtype.is_floating_point else 1 if dtype == torch.bool else torch.iinfo(dtype).max
        blank = torch.full(entry.absent.shape, unset, dtype=dtype)
        before = {each: each.bound() for each in self.state.entries.values()}
        for each in before:
            each.bind(each.dress(torch.empty_like(each.absent)))
        entry.bind(blank if entry.is_buffer else nn.Parameter(blank, requires_grad=False))
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                for initialize in _initializers(self.model, entry.name if entry.name in entry.keys else entry.keys[0]):
                    initialize()
            value = entry.bound()
        finally:
            for each, tensor in before.items():
                if tensor is not None:
                    each.bind(tensor)
        if (
            value is None
            or value.is_meta
            or (value.isnan().any() if math.isnan(unset) else value.numel() > 1 and (value == unset).all())
        ):
            where = "" if self.files is None or not entry.persistent else f", is not in {self._weights}"
            raise InputError(
                f"{entry.keys[0]} is on the meta device{where}, and no reset_parameters() or _init_weights() sets it. "
                "Give it a value on the CPU"
            )
        return value.detach()


def _own(entry: Entry) -> Tensor | None:
    return None if entry.original is None or entry.original.is_meta else entry.original


def _initializers(model: nn.Module, key: str) -> list[Callable[[], object]]:
    """From the innermost module outwards, as Module.apply() goes."""
    parts = key.split(".")[:-1]
    chain: list[Any] = [model.get_submodule(".".join(parts[:length])) for length in range(len(parts) + 1)]
    for module in chain:
        if modeling.is_instance(module, "peft.tuners.lora", "LoraLayer") and "lora_" in key:
            return [lambda layer=module, name=name: layer.reset_lora_parameters(name, True) for name in module.r]  # type: ignore[misc]
    found: list[Callable[[], object]] = []
    owner: Any = None
    for module in chain:
        owner = module if modeling.is_pretrained(module) else owner
        if owner is not None:
            found.append(lambda owner=owner, module=module: owner._init_weights(module))  # type: ignore[misc]
        if owner is None or module is chain[-1]:
            found += [
                getattr(module, name) for name in ("reset_parameters", "_reset_parameters") if hasattr(module, name)
            ]
    return found[::-1]
