"""Finds a model's units: the modules whose calls a stage either computes whole or skips."""

import dataclasses
import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from sluice import trees
from sluice.errors import InputError
from sluice.hf import modeling


@dataclasses.dataclass
class Call:
    """One call of a unit on the sample."""

    # The unit's name, with "#2" and so on after it for a unit's later calls.
    name: str
    module: nn.Module
    # The attributes in which the unit leaves tensors for other code, as a module and a name each.
    attributes: list[tuple[nn.Module, str]]

    def reachable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Any]]:
        """The call's tensor arguments, and the objects that it may change."""
        tensors: list[Tensor] = []
        objects: list[Any] = []
        trees.scan((args, *kwargs.values()), tensors, objects)
        return tensors, objects + modeling.captured_outputs()

    def with_attributes(self, result: Any) -> Any:
        return (result, *(getattr(module, key, None) for module, key in self.attributes)) if self.attributes else result

    def take_attributes(self, packed: Any) -> Any:
        """The reverse of `with_attributes`."""
        for index, (module, key) in enumerate(self.attributes, 1):
            setattr(module, key, packed[index])
        return packed[0] if self.attributes else packed


def find_units(model: nn.Module, opened: Sequence[str]) -> dict[nn.Module, str]:
    """Each module that counts as a unit when the code between units calls it, with its name.

    Those are the blocks in each outermost ModuleList or Sequential, the other largest submodules with parameters or
    buffers, and all that has parameters inside either. A module that matches a pattern in `opened` is cut further.
    """
    names = {module: name for name, module in model.named_modules()}
    for pattern in opened:
        if not fnmatch.filter(names.values(), pattern):
            raise InputError(f'cut_inside has "{pattern}", which matches no module of the model')

    def visit(module: nn.Module, is_block: bool) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.ModuleList) or type(module).forward is nn.Sequential.forward
        inside = (any(fnmatch.fnmatch(names[each], pattern) for pattern in opened) for each in module.modules())
        if module is model or is_list or any(inside) or (not is_block and _has_blocks(module)):
            for child in module.children():
                yield from visit(child, is_list)
        else:
            yield from (each for each in module.modules() if _has_state(each) or (is_block and each is module))

    # A parametrization runs whenever its weight is read, and not in the order of the model.
    return {unit: names[unit] for unit in visit(model, False) if ".parametrizations." not in f".{names[unit]}."}


def _has_blocks(module: nn.Module) -> bool:
    lists = nn.ModuleList | nn.Sequential
    return any(isinstance(each, lists) and "parametrizations" not in name for name, each in module.named_modules())


def _has_state(module: nn.Module) -> bool:
    return any(
        value is not None and key not in each._non_persistent_buffers_set
        for each in module.modules()
        for key, value in (*each._parameters.items(), *each._buffers.items())
    )
