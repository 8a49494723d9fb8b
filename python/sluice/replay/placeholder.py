"""Tensors that have only a shape, in place of values that another stage has."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from sluice import trees
from sluice.errors import InputError

aten = torch.ops.aten

# These read only the shape, the dtype and the device of their first argument.
_LIKE = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like}
_NEW = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
SHAPE_ONLY = _LIKE | _NEW | {aten.randint_like}
_OUTSIDE = "code that runs outside the forward pass, such as a backward function,"


class Placeholder(Tensor):
    """Arithmetic between units turns placeholders into other placeholders. Any use of their values is an error."""

    # What is computing: a unit, or code outside any forward pass. Only between units is it None, and only there may a
    # placeholder be used.
    computing: ClassVar[str | None] = _OUTSIDE

    # What the tensor stands for, such as "the output of model.layers.3".
    origin: str
    # The parameter's or buffer's name, if it stands for one.
    state: str | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: "type[Placeholder]",
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        origin: str,
        strides: Sequence[int] | None = None,
    ) -> "Placeholder":
        tensor = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        tensor.origin = origin
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Placeholder({self.origin}, shape={list(self.shape)})"

    def refuse(self, user: str) -> NoReturn:
        if user is _OUTSIDE:
            raise InputError(f"{user} reads {self.origin} from its module. Save it in the forward pass instead")
        raise InputError(
            f"{user} needs {self.origin}, which this stage does not have, because the model did not use it there on "
            "the sample. Give Pipeline a sample that takes the same path through the model"
        )

    def tolist(self) -> NoReturn:
        self.refuse("tolist()")

    def numpy(self, **_: object) -> NoReturn:
        self.refuse("numpy()")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(tensor for tensor in trees.tensors_of((args, kwargs)) if isinstance(tensor, Placeholder))
        if func.overloadpacket in SHAPE_ONLY:
            sizes = ((0,), (1,)) if func.overloadpacket in _NEW else (first.shape, first.stride())
            return func(torch.empty_strided(*sizes, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if cls.computing is not None:
            first.refuse(cls.computing)
        written = written_by(func, args, kwargs)
        if any(not isinstance(tensor, Placeholder) or tensor.state is not None for tensor in written):
            first.refuse(f"the in-place operation {func}")
        try:
            result = infer(func, args, kwargs)
        except (RuntimeError, NotImplementedError, IndexError, TypeError):
            first.refuse(f"the operation {func}")
        if torch.Tag.nondeterministic_seeded in func.tags:
            # Draws as many random numbers as the stage with the real tensor does.
            filled_args, filled_kwargs = trees.map_tensors((args, kwargs), _filled)
            func(*filled_args, **filled_kwargs)
        if written:
            return written[0] if len(written) == 1 else tuple(written)
        device = kwargs.get("device") or first.device
        return trees.map_tensors(result, lambda like: cls(like.shape, like.dtype, device, first.origin, like.stride()))


def _filled(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Placeholder):
        return tensor
    return torch.full(tensor.shape, 0.5, dtype=tensor.dtype, device=tensor.device)


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an ATen operation changes in place."""
    if not func._schema.is_mutable:
        return []
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return trees.tensors_of(written)


def infer(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An ATen operation's result on the meta device. Raises if its shape depends on the values of a placeholder."""
    if torch.Tag.inplace_view in func.tags or torch.Tag.data_dependent_output in func.tags:
        raise NotImplementedError(func)
    if func is aten.index.Tensor:
        args = (args[0], [part for index in args[1] for part in _as_positions(index)])
    args, kwargs = trees.map_tensors(
        (tuple(args), kwargs),
        lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta"),
    )
    return func(*args, **(kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs))


def _as_positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """How many elements a mask selects cannot be known on the meta device."""
    is_mask = index is not None and index.dtype == torch.bool and index.ndim > 0 and not isinstance(index, Placeholder)
    return index.nonzero().unbind(1) if index is not None and is_mask else [index]
