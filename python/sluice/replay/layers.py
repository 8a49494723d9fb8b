"""Turns a dry run's findings into the engine's layers: their calls, their parameters, and what must cross each cut."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from sluice.errors import InputError
from sluice.replay.dry_run import Trace
from sluice.replay.provenance import Inside, Output, Source
from sluice.replay.state import Entry, State


@dataclasses.dataclass(frozen=True)
class Declaration:
    """A ParameterSpec of nn/parameter.h."""

    name: str
    like: Tensor
    trainable: bool
    buffer: bool
    compact: bool

    @staticmethod
    def of(entry: Entry, trainable: bool, buffer: bool, precision: torch.dtype) -> "Declaration":
        """A 16-bit parameter that is trained in mixed precision gets an fp32 master weight and an fp32 gradient."""
        mixed = trainable and entry.absent.dtype == precision != torch.float32
        return Declaration(entry.name, entry.absent.float() if mixed else entry.absent, trainable, buffer, mixed)


@dataclasses.dataclass
class Layer:
    name: str
    calls: range
    cost: float = 1.0
    # Layers of one kind cost the same, so only the first is timed.
    kind: str = ""
    declarations: list[Declaration] = dataclasses.field(default_factory=list)
    # Of those parameters: which the code between units uses, and which are used other than as a linear layer's.
    between: set[str] = dataclasses.field(default_factory=set)
    direct: set[str] = dataclasses.field(default_factory=set)


class Layering:
    def __init__(self, trace: Trace, state: State, precision: torch.dtype) -> None:
        self._trace = trace
        self._state = state
        self._within = [{entry.name for entry in state.within(call.module)} for call in trace.calls]
        # Why some calls cannot be parted.
        self.obstacles: list[str] = []
        self.layers = self._group()
        # The layer of each call, and last that of the code after all calls.
        self.layer_of = [index for index, layer in enumerate(self.layers) for _ in layer.calls] + [len(self.layers) - 1]
        users = self._find_users()
        # By call and slot: the last layer that needs the output, or its own.
        self.needed_until = [
            [max(users[Output(call, slot)], default=self.layer_of[call]) for slot in range(len(outputs))]
            for call, outputs in enumerate(trace.outputs)
        ]
        self._declare(users, precision)
        for index, layer in enumerate(self.layers):
            self._estimate(index, layer)

    def crossing(self, layer: int) -> list[Output]:
        """The outputs that a stage which begins with `layer` receives."""
        return [
            Output(call, slot)
            for call in range(self.layers[layer].calls.start)
            for slot, last in enumerate(self.needed_until[call])
            if last >= layer
        ]

    def crossing_bytes(self, layer: int) -> int:
        return sum(self._trace.outputs[call][slot].nbytes for call, slot in self.crossing(layer))

    def _inseparable(self) -> Iterator[tuple[int, int, str]]:
        """The first and last calls of each run that one stage must compute, and the reason."""
        calls, findings = self._trace.calls, self._trace.findings
        last = len(calls) - 1
        for user, sources in [*findings.reads.items(), (None, findings.between)]:
            for maker in sorted({each.call for each in sources if isinstance(each, Inside) and each.call != user}):
                reader = "the code between modules" if user is None else calls[user].name
                how = "through a hook, a global, a nested object or an argument that it changes in place"
                yield maker, last if user is None else user, f"{calls[maker].name} passes a tensor to {reader} {how}"
        for name in sorted(self._trace.changed_buffers | {each for each in findings.changed if isinstance(each, str)}):
            key = self._state.entries[name].keys[0]
            touching = findings.constant_users[name] | {i for i, own in enumerate(self._within) if name in own}
            touching |= {call for call, sources in findings.reads.items() if name in sources}
            users = [call for call in touching if call is not None]
            if name in findings.between or None in touching or not users:
                yield 0, last, f"{key} is changed by the forward pass, and used between modules"
            else:
                yield min(users), max(users), f"{key} is changed by the forward pass, and used by several calls"

    def _group(self) -> list[Layer]:
        calls = self._trace.calls
        joined: set[int] = set()
        for first, last, reason in self._inseparable():
            joined.update(range(first + 1, last + 1))
            self.obstacles += [reason] * (last > first)
        starts = [index for index in range(len(calls)) if index not in joined]
        layers = [
            Layer(calls[start].name, range(start, end)) for start, end in itertools.pairwise([*starts, len(calls)])
        ]
        return layers or [Layer("model", range(0))]

    def _find_users(self) -> dict[Source, set[int]]:
        """The layers that need each source's values."""
        findings, count = self._trace.findings, len(self.layers)
        users: dict[Source, set[int]] = collections.defaultdict(set)
        for call, own in enumerate(self._within):
            for source in own | findings.reads[call]:
                users[source].add(self.layer_of[call])
        for name, calls in findings.constant_users.items():
            users[name] |= {self.layer_of[call or 0] for call in calls}
        for position, sources in findings.branches:
            for source in sources:
                users[source].update(range(self.layer_of[position], count))
        # A real tensor cannot be updated from a placeholder. So the other arguments are needed wherever it is real.
        known = -1
        while known != (known := sum(map(len, users.values()))):
            for position, changed, sources in findings.updates:
                real = self._real_in(changed, users) & set(range(self.layer_of[position], count))
                for source in sources - changed:
                    users[source] |= real
        return users

    def _real_in(self, sources: Iterable[Source], users: dict[Source, set[int]]) -> set[int]:
        """The layers on whose stage a tensor with these sources may be real."""
        ends = [max(users[each], default=self.layer_of[each.call]) for each in sources if isinstance(each, Output)]
        held = [users[each] for each in sources if isinstance(each, str)]
        return set(range(min(ends) + 1)) if ends else set().union(*held) if held else set(range(len(self.layers)))

    def _declare(self, users: dict[Source, set[int]], precision: torch.dtype) -> None:
        findings = self._trace.findings
        nearest = 0
        for name, entry in self._state.entries.items():
            changes = name in self._trace.changed_buffers
            if not entry.persistent and not changes:
                continue
            if name in findings.changed and name in findings.between and not entry.is_buffer:
                raise InputError(f"the model changes the parameter {entry.keys[0]} in place, between its modules")
            # What the sample does not use is kept, frozen, beside its neighbour in the model.
            layers = sorted(users[name]) or [nearest]
            nearest = layers[-1]
            between = name in findings.between or None in findings.constant_users[name]
            # The engine cannot tie buffers. One that does not change is as good as a frozen parameter.
            buffer = entry.is_buffer and len(layers) == 1
            declaration = Declaration.of(entry, entry.absent.requires_grad and bool(users[name]), buffer, precision)
            for layer in (self.layers[index] for index in layers):
                layer.declarations.append(declaration)
                if between or (changes and len(self.layers) == 1):
                    layer.between.add(name)
                if between or any(name in findings.direct[call] for call in layer.calls):
                    layer.direct.add(name)

    def _estimate(self, index: int, layer: Layer) -> None:
        """From shapes alone, so that all ranks agree."""
        outputs = [tensor for call in layer.calls for tensor in self._trace.outputs[call]]
        modules = [self._trace.calls[call].module for call in layer.calls]
        widest = max(outputs, key=Tensor.numel, default=torch.empty(1))
        features = widest.shape[1 if widest.ndim > 3 else -1] if widest.ndim > 0 else 1
        looked_up = all(isinstance(module, nn.Embedding) for module in modules)
        weights = 0 if looked_up else sum(each.like.numel() for each in layer.declarations if not each.buffer)
        layer.cost = 1 + (weights / max(1, features) + 16) * widest.numel()
        inputs = [self._trace.outputs[call][slot].shape for call, slot in self.crossing(index)]
        leaving = self.crossing_bytes(index + 1) if index + 1 < len(self.layers) else None
        parts = [type(each).__qualname__ for module in modules for each in module.modules()]
        state = [(each.like.shape, each.like.dtype, each.trainable) for each in layer.declarations]
        layer.kind = repr((parts, state, inputs, leaving, [(each.shape, each.requires_grad) for each in outputs]))
