"""Cuts a batch into microbatches, and fingerprints it so that ranks can tell that they were given the same one."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sluice import trees
from sluice.errors import InputError

Microbatch = dict[str, Any] | tuple[Any, ...]
# The most elements of a tensor that its fingerprint covers.
_SAMPLED = 1 << 14


class Microbatches(list[Any]):
    """A batch that is cut already. Each item is a dict or a tuple, and they may differ in shape."""


def _as_arguments(batch: Any) -> Microbatch:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list | Tensor):
        return (batch,) if isinstance(batch, Tensor) else tuple(batch)
    raise InputError(f"a batch is a dict of keyword arguments or a tuple, not a {type(batch).__name__}")


def count_samples(batch: Microbatch) -> int:
    """The first dimension of the batch's tensors. Those with a first dimension of 1 are broadcast."""
    sizes = [len(tensor) for tensor in trees.tensors_of(batch) if tensor.ndim > 0]
    if not sizes:
        raise InputError("a batch needs a tensor whose first dimension counts the samples")
    return next((size for size in sizes if size != 1), 1)


def cut(batch: Any, count: int) -> list[Microbatch]:
    """At most `count` microbatches, as even as possible, the larger first."""
    if isinstance(batch, Microbatches):
        parts = [_as_arguments(each) for each in batch]
        if not parts:
            raise InputError("a batch needs at least one microbatch")
        return parts
    whole = _as_arguments(batch)
    direct = [each for each in (whole.values() if isinstance(whole, dict) else whole) if isinstance(each, Tensor)]
    samples = count_samples(tuple(direct) if any(each.ndim for each in direct) else whole)
    if samples == 0:
        raise InputError("the batch has no samples")
    if (count := min(count, samples)) == 1:
        return [whole]
    bounds = [index * (samples // count) + min(index, samples % count) for index in range(count + 1)]
    return [_part(whole, slice(*bounds[index : index + 2]), samples, "the batch") for index in range(count)]


def _part(value: Any, rows: slice, samples: int, name: str) -> Any:
    if isinstance(value, Tensor):
        if value.ndim == 0 or len(value) == 1:
            return value
        if len(value) != samples:
            raise InputError(
                f"{name} has {len(value)} rows, but the batch has {samples} samples. Cut such a batch yourself, and "
                "pass sluice.Microbatches([...])"
            )
        return value[rows]
    if isinstance(value, list) and len(value) == samples:
        # An item for each sample, unless it is a list of whole tensors that happens to have that length.
        batched = all(isinstance(each, Tensor) and each.shape[:1] == (samples,) for each in value)
        if batched:
            raise InputError(
                f"{name} is a list of {samples} tensors of {samples} rows, so either could count the samples. Make it "
                "a tuple to cut each tensor, or pass sluice.Microbatches([...])"
            )
        return value[rows]
    items = trees.items_of(value)
    if items is None or not (trees.tensors_of(value) or isinstance(value, dict)):
        return value
    return trees.build(type(value), [(key, _part(child, rows, samples, f"{name}[{key!r}]")) for key, child in items])


def fingerprint(parts: list[Microbatch]) -> int:
    """Covers each tensor's shape, and evenly spaced elements of it."""
    value = 0
    for tensor in trees.tensors_of(parts):
        sampled = tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLED].cpu()
        data = bytearray(sampled.nbytes)
        if data:
            torch.frombuffer(data, dtype=tensor.dtype).copy_(sampled)
        value = zlib.crc32(data, zlib.crc32(repr(tensor.shape).encode(), value))
    return value
