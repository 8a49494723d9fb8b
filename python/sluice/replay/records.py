"""Describes what a unit's call has done, so that another stage can do the same without computing.

A record is one line of JSON. It holds the structure of the call's result, the call's changes to the lists, dicts and
objects among its arguments, and each tensor's dtype and shape. The tensors themselves, its slots, travel beside it.
Nothing is pickled.
"""

import dataclasses
import functools
import json
from collections.abc import MutableMapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from sluice import trees
from sluice.errors import InputError

# The containers that this process has seen a unit return, by their qualified names.
_KINDS: dict[str, type] = {f"builtins.{kind.__name__}": kind for kind in (tuple, list, dict)}


class Unsendable:
    """Stands for an object that an earlier stage's unit returned, and that is no tensor, constant or container."""

    def __init__(self, kind: str, unit: str) -> None:
        self._message = f"{unit} returns a {kind}, which a later stage needs but cannot be sent; return tensors"

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __iter__ = __len__ = __getitem__ = __call__ = __index__ = __float__ = __eq__ = _refuse
    __hash__ = object.__hash__


@dataclasses.dataclass(frozen=True)
class Slot:
    dtype: torch.dtype
    shape: tuple[int, ...]
    on_cpu: bool


@dataclasses.dataclass(frozen=True)
class Record:
    result: Any
    changes: list[Any]
    slots: list[Slot]
    # Whether `restore` needs the objects that the call could reach.
    refers: bool

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(line: str) -> "Record":
        result, changes, slots, refers = json.loads(line)
        return Record(result, changes, [Slot(getattr(torch, d), tuple(s), cpu) for d, s, cpu in slots], refers)

    def restore(
        self, unit: str, tensors: Sequence[Tensor], reachable: Sequence[Any], others: Sequence[Any] = ()
    ) -> Any:
        """Repeats the changes and returns the result. `others` is `Recorder.others`, on the stage that computed."""

        def decode(node: Any) -> Any:
            if not isinstance(node, list):
                return node
            if node[0] == "tensor":
                return tensors[node[1]]
            if node[0] == "reachable":
                return reachable[node[1]]
            if node[0] == "other":
                return others[node[1]] if others else Unsendable(node[2], unit)
            if node[0] not in _KINDS:
                raise InputError(f"{unit} returns a {node[0]}, which no module returned on the sample")
            return trees.build(_KINDS[node[0]], [(decode(key), decode(child)) for key, child in node[1]])

        for index, kept, added in self.changes:
            container = _state_of(reachable[index])
            if isinstance(container, list):
                container[kept:] = map(decode, added)
                continue
            for key in kept:
                container.pop(decode(key), None)
            container.update({decode(key): decode(child) for key, child in added})
        return decode(self.result)


class Recorder:
    """Make one just before a call, with the objects that the call can change, and `finish` it with the result."""

    def __init__(self, reachable: list[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.others: list[Any] = []
        self._reachable = reachable
        self._before = [_copy(_state_of(each)) for each in reachable]
        self._refers = False

    def finish(self, result: Any) -> str:
        encoded = self._encode(result)
        changes = [change for index in range(len(self._before)) if (change := self._change(index))]
        slots = [(str(tensor.dtype).removeprefix("torch."), tensor.shape, tensor.is_cpu) for tensor in self.tensors]
        return json.dumps([encoded, changes, slots, self._refers or bool(changes)], separators=(",", ":"))

    def _change(self, index: int) -> list[Any] | None:
        before, now = self._before[index], _state_of(self._reachable[index])
        if isinstance(before, list):
            common = min(len(before), len(now))
            kept = next((i for i in range(common) if before[i] is not now[i]), common)
            return None if kept == len(before) == len(now) else [index, kept, [self._encode(x) for x in now[kept:]]]
        if before is None:
            return None
        removed = [self._encode(key) for key in before if key not in now]
        added = [(key, child) for key, child in now.items() if key not in before or before[key] is not child]
        return [index, removed, self._encode_items(added)] if removed or added else None

    def _encode_items(self, items: list[tuple[Any, Any]]) -> list[Any]:
        return [(self._encode(key), self._encode(child)) for key, child in items]

    def _encode(self, value: Any) -> Any:
        if type(value) in trees.CONSTANTS:
            return value
        if isinstance(value, Tensor):
            slot = _place_of(value, self.tensors)
            if slot == len(self.tensors):
                self.tensors.append(value)
            return ["tensor", slot]
        if (index := _place_of(value, self._reachable)) < len(self._reachable):
            self._refers = True
            return ["reachable", index]
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        if (items := trees.items_of(value)) is None:
            self.others.append(value)
            return ["other", len(self.others) - 1, name]
        _KINDS[name] = type(value)
        return [name, self._encode_items(items)]


def _state_of(value: Any) -> Any:
    """The list or mapping in which an object keeps what a unit may change, or None."""
    if isinstance(value, list | MutableMapping):
        return value
    return None if callable(value) else getattr(value, "__dict__", None)


def _copy(value: Any) -> list[Any] | dict[Any, Any] | None:
    return list(value) if isinstance(value, list) else dict(value) if isinstance(value, MutableMapping) else None


def _place_of(value: object, among: Sequence[object]) -> int:
    return next((index for index, each in enumerate(among) if each is value), len(among))
