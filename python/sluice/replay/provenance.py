"""Tracks, during the dry run, what each tensor was computed from and what each unit's call reads."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sluice import trees
from sluice.errors import InputError
from sluice.replay import placeholder
from sluice.replay.placeholder import Placeholder


class Output(NamedTuple):
    """A tensor that a call has returned."""

    call: int
    slot: int


@dataclasses.dataclass(frozen=True)
class Inside:
    """A tensor that a call has made without returning it, and perhaps left in an attribute of a module."""

    call: int
    attribute: tuple[nn.Module, str] | None = None


@dataclasses.dataclass(frozen=True)
class Input:
    """A tensor of the microbatch, which every stage has."""


# A string is the name of a parameter or a persistent buffer.
Source = Output | Inside | Input | str
Sources = frozenset[Source]


@dataclasses.dataclass
class Findings:
    """A position is the index of the next call, for the code between units."""

    # By call: what it reads, and which parameters it reads other than as a linear layer's.
    reads: dict[int, set[Source]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    direct: dict[int, set[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    # The sources that the code between units touches.
    between: set[Source] = dataclasses.field(default_factory=set)
    # The positions at which that code needs values, and not only shapes.
    branches: list[tuple[int, Sources]] = dataclasses.field(default_factory=list)
    # Its in-place operations: the position, the sources of what is changed, and those of the other arguments.
    updates: list[tuple[int, Sources, Sources]] = dataclasses.field(default_factory=list)
    # The outputs, inputs and parameters that are themselves changed in place.
    changed: set[Source] = dataclasses.field(default_factory=set)
    # The calls that touch each non-persistent buffer. None is the code between units.
    constant_users: dict[str, set[int | None]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))


class Provenance(TorchDispatchMode):
    """Sources belong to a tensor's storage, so that views and in-place changes are followed."""

    def __init__(self, materialize: Callable[[str], Tensor], originals: dict[int, str]) -> None:
        """`materialize` gives a named parameter's value. `originals` has the keys of the model's own tensors, by id."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.findings = Findings()
        # The call that is computing, if any, and the number of calls that have ended.
        self.call: int | None = None
        self.position = 0
        # The parameters of the linear layer that is running.
        self.in_linear: set[str] = set()
        self._materialize = materialize
        self._originals = originals
        self._paused = False
        self._sources: weakref.WeakKeyDictionary[object, Sources] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakKeyDictionary[object, Source] = weakref.WeakKeyDictionary()
        self._constants: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def mark(self, tensor: Tensor, source: Source) -> Tensor:
        self._roots[_storage(tensor)] = source
        self._sources[_storage(tensor)] = frozenset([source])
        return tensor

    def mark_constant(self, tensor: Tensor, name: str) -> None:
        self._constants[_storage(tensor)] = name

    def sources_of(self, tensors: Iterable[Tensor]) -> Sources:
        found: set[Source] = set()
        for tensor in tensors:
            state = tensor.state if isinstance(tensor, Placeholder) else None
            found.update([state] if state else self._sources.get(_storage(tensor), ()))
        return frozenset(found)

    def need_values(self, tensors: Iterable[Tensor]) -> None:
        sources = self.sources_of(tensors)
        if self.call is not None:
            self.findings.reads[self.call] |= sources
        else:
            self.findings.between |= sources
            self.findings.branches.append((self.position, sources))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        if torch._C._current_graph_task_id() != -1:
            raise InputError("the model takes a gradient inside its forward pass, which cannot be pipelined")
        args, kwargs = trees.map_tensors((args, kwargs), self._real)
        tensors = trees.tensors_of((args, kwargs))
        if func.overloadpacket in placeholder.SHAPE_ONLY:
            return func(*args, **kwargs)
        sources = self.sources_of(tensors)
        written = placeholder.written_by(func, args, kwargs)
        if self.call is None:
            self._note_between(func, args, kwargs, sources, written)
        else:
            self.findings.reads[self.call] |= sources
            self.findings.direct[self.call] |= {each for each in sources if isinstance(each, str)} - self.in_linear
            sources = frozenset([Inside(self.call)] if sources else [])
        result = func(*args, **kwargs)
        # LayerDrop skips a block if such a number is small. The dry run has to see all blocks.
        if func.overloadpacket is torch.ops.aten.rand and result.numel() == 1 and self.call is None:
            result.fill_(1 - torch.finfo(result.dtype).eps)
        self._propagate(sources, tensors, written, trees.tensors_of(result))
        return result

    def _real(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._originals:
            raise InputError(
                f"the model uses {self._originals[id(tensor)]} through a reference that is not an attribute of a "
                "module, such as a plain list or a closure; register it with nn.ParameterList, or use it by its name"
            )
        if isinstance(tensor, Placeholder) and tensor.state is not None:
            return self._materialize(tensor.state)
        if (name := self._constants.get(_storage(tensor))) is not None:
            self.findings.constant_users[name].add(self.call)
        return tensor

    def _note_between(self, func: Any, args: Any, kwargs: Any, sources: Sources, written: list[Tensor]) -> None:
        self.findings.between |= sources
        for tensor in written:
            if isinstance(name := self._roots.get(_storage(tensor)), str) and tensor.is_floating_point():
                self.findings.branches.append((0, frozenset([name])))
            self.findings.updates.append((self.position, self.sources_of([tensor]), sources))
        if not sources - {Input()}:
            return

        def hollow(tensor: Tensor) -> Tensor:
            if not self.sources_of([tensor]) - {Input()}:
                return tensor
            return Placeholder(tensor.shape, tensor.dtype, tensor.device, "", tensor.stride())

        try:
            placeholder.infer(func, *trees.map_tensors((args, kwargs), hollow))
        except (RuntimeError, NotImplementedError, IndexError, TypeError):
            self.findings.branches.append((self.position, sources))

    def _propagate(self, sources: Sources, given: list[Tensor], written: list[Tensor], made: list[Tensor]) -> None:
        for tensor in written:
            storage = _storage(tensor)
            self._sources[storage] = self._sources.get(storage, frozenset()) | sources
            if storage in self._roots:
                self.findings.changed.add(self._roots[storage])
        known = [_storage(tensor) for tensor in given]
        for storage in map(_storage, made):
            if sources and all(storage is not each for each in known):
                self._sources[storage] = sources


class ValueReads(TorchFunctionMode):
    """Notes the ways to read a tensor's values that are no ATen operation."""

    _READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr)

    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self._provenance = provenance

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._READERS:
            self._provenance.need_values(args[:1])
        return func(*args, **(kwargs or {}))


def _storage(tensor: Tensor) -> object:
    return (tensor if tensor.layout == torch.strided else tensor._values()).untyped_storage()
