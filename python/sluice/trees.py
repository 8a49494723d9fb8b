"""Walks the nested tuples, lists, mappings and dataclasses in which models pass tensors."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

CONSTANTS = (type(None), bool, int, float, str)


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and children of a container, or None for anything else."""
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def build(kind: type[Any], items: list[tuple[Any, Any]]) -> Any:
    """The reverse of `items_of`."""
    if issubclass(kind, tuple | list):
        children = [child for _, child in items]
        return kind._make(children) if hasattr(kind, "_make") else kind(children)
    if not dataclasses.is_dataclass(kind):
        return kind(None, items) if kind is collections.defaultdict else kind(dict(items))
    if issubclass(kind, Mapping):
        # The outputs of transformers and diffusers, whose constructor fills both their fields and their items.
        fields = {field.name for field in dataclasses.fields(kind)}
        built = kind(**{key: child for key, child in items if key in fields})
        for key, child in items:
            if key not in fields:
                built[key] = child  # type: ignore[index]
        return built
    built = object.__new__(kind)  # type: ignore[assignment]
    for key, child in items:
        object.__setattr__(built, key, child)
    return built


def scan(value: Any, tensors: list[Tensor], objects: list[Any]) -> None:
    """Appends the tensors in `value` to `tensors`, and all else that can change in place to `objects`."""
    if isinstance(value, Tensor):
        tensors.append(value)
    elif type(value) is tuple:
        for child in value:
            scan(child, tensors, objects)
    elif not isinstance(value, CONSTANTS):
        if not isinstance(value, tuple):
            objects.append(value)
        for _, child in items_of(value) or ():
            scan(child, tensors, objects)


def tensors_of(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    scan(value, tensors, [])
    return tensors


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of the structure of `value`, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    items = None if isinstance(value, CONSTANTS) else items_of(value)
    if items is None:
        return value
    if not tensors_of(value):
        # Also spares a model's config, which may be a dataclass.
        return copy.copy(value) if isinstance(value, list | dict) else value
    return build(type(value), [(key, map_tensors(child, change)) for key, child in items])
