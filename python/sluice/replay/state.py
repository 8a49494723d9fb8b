"""A model's parameters and buffers, and the places in its modules where each is bound."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from sluice.errors import InputError
from sluice.replay.placeholder import Placeholder


@dataclasses.dataclass(eq=False)
class Entry:
    """One parameter or buffer, however many modules share it."""

    # The engine's name for it.
    name: str
    # All its names in the model, and for each the module and the attribute.
    keys: list[str]
    places: list[tuple[nn.Module, str]]
    # The model's own tensor, until the engine has its value.
    original: Tensor | None
    # A tensor on the meta device with its shape and dtype, for a rank that does not hold it.
    absent: Tensor
    is_buffer: bool
    persistent: bool

    def bound(self) -> Tensor | None:
        module, key = self.places[0]
        return module._buffers[key] if self.is_buffer else module._parameters[key]

    def bind(self, tensor: Tensor) -> None:
        for module, key in self.places:
            (module._buffers if self.is_buffer else module._parameters)[key] = tensor  # type: ignore[assignment]

    def dress(self, tensor: Tensor) -> Tensor:
        """Makes a parameter's tensor pass for an nn.Parameter."""
        return tensor if self.is_buffer else as_parameter(tensor)

    def placeholder(self, device: torch.device) -> Tensor:
        kind = "buffer" if self.is_buffer else "parameter"
        tensor = Placeholder(self.absent.shape, self.absent.dtype, device, f"the {kind} {self.keys[0]}")
        tensor.state = self.name
        return self.dress(tensor)


def as_parameter(tensor: Tensor) -> Tensor:
    """Unlike nn.Parameter(), keeps the very tensor, which the engine also holds."""
    tensor._is_param = True
    return tensor


class State:
    def __init__(self, model: nn.Module, choose_name: Callable[[list[str]], str]) -> None:
        """`choose_name` gives a tensor's name from all its keys."""
        found: dict[int, Entry] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None:
                    continue
                name = f"{prefix}.{key}" if prefix else key
                if id(tensor) not in found:
                    found[id(tensor)] = _describe(name, tensor, is_buffer=key in module._buffers)
                entry = found[id(tensor)]
                entry.keys.append(name)
                entry.places.append((module, key))
                entry.persistent |= key not in module._non_persistent_buffers_set
        for entry in found.values():
            entry.name = choose_name(entry.keys)
        self.entries = {entry.name: entry for entry in found.values()}
        self.by_key = {key: entry for entry in found.values() for key in entry.keys}
        self._by_module: dict[nn.Module, list[Entry]] = {}
        for entry in found.values():
            for module, _ in entry.places:
                self._by_module.setdefault(module, []).append(entry)

    def within(self, module: nn.Module) -> list[Entry]:
        return list(dict.fromkeys(entry for each in module.modules() for entry in self._by_module.get(each, [])))


def bind_all(entries: Iterable[Entry], tensors: Mapping[str, Tensor]) -> None:
    """Binds each entry to its tensor in `tensors`, or to one on the meta device if that has none."""
    for entry in entries:
        entry.bind(tensors.get(entry.name, entry.absent))


def _describe(name: str, tensor: Tensor, is_buffer: bool) -> Entry:
    if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        raise InputError(
            f"{name} is a {type(tensor).__name__}, but Sluice holds only plain, dense tensors. Run a lazy module once "
            "first, and load a model without quantization or sharding"
        )
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        raise InputError(f"{name} has a gradient hook, which Sluice would not call")
    absent = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return Entry(
        name, [], [], tensor, absent if is_buffer else nn.Parameter(absent, tensor.requires_grad), is_buffer, False
    )
