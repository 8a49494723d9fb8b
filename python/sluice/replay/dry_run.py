"""Runs a model once on a sample, with one unit's parameters in memory at a time, and notes how its parts connect."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sluice import trees
from sluice.errors import InputError
from sluice.extension import native
from sluice.hf import modeling
from sluice.replay import linear, patches
from sluice.replay.provenance import Findings, Input, Inside, Output, Provenance, ValueReads
from sluice.replay.records import Record, Recorder
from sluice.replay.state import Entry, State
from sluice.replay.units import Call

# A floating-point output with more elements than this is not kept for timing the layers.
_LARGEST_KEPT = 1 << 16


class Task(Protocol):
    """Calls the model and the loss. A feed is the first layer's input, which every later layer also receives."""

    def run(self, feed: Any, place: Callable[[Tensor], Tensor], scored: bool) -> Any:
        """The model's output. Each input tensor goes through `place`. `scored` says that `score` will follow."""

    def score(self, output: Any, context: native.Context | None) -> Any:
        """The last layer's output. There is no context in a dry run."""


@dataclasses.dataclass
class Trace:
    calls: list[Call]
    findings: Findings
    # By call: its record, and its outputs on the CPU, or on the meta device if they are large.
    records: list[str] = dataclasses.field(default_factory=list)
    outputs: list[list[Tensor]] = dataclasses.field(default_factory=list)
    changed_buffers: set[str] = dataclasses.field(default_factory=set)
    uses_checkpointing: bool = False
    uses_host_random: bool = False


@dataclasses.dataclass
class Subject:
    model: nn.Module
    state: State
    units: dict[nn.Module, str]
    task: Task
    # Gives a buffer's or a parameter's value where that is cheap, and otherwise any harmless one.
    stand_in: Callable[[Entry], Tensor]


def trace(subject: Subject, feed: Any, device: torch.device) -> Trace:
    """Leaves the model's parameters and persistent buffers bound to tensors of its own."""
    first = _DryRun(subject, device, {}).run(feed)
    attributes = collections.defaultdict(list)
    uses = [(None, first.findings.between), *first.findings.reads.items()]
    for left in {each for user, sources in uses for each in sources if isinstance(each, Inside) and each.call != user}:
        if left.attribute is not None:
            attributes[left.call].append(left.attribute)
    if not attributes:
        return first
    order = {module: index for index, module in enumerate(subject.model.modules())}
    for found in attributes.values():
        found.sort(key=lambda attribute: (order[attribute[0]], attribute[1]))
    return _DryRun(subject, device, attributes).run(feed)


class _DryRun:
    def __init__(
        self, subject: Subject, device: torch.device, attributes: dict[int, list[tuple[nn.Module, str]]]
    ) -> None:
        self._subject = subject
        self._device = device
        self._attributes = attributes
        self._entries = entries = subject.state.entries.values()
        originals = {id(e.original): e.keys[0] for e in entries if e.original is not None and e.persistent}
        self._tracker = Provenance(lambda name: self._materialize(subject.state.entries[name]), originals)
        self._trace = Trace([], self._tracker.findings)
        self._counts: collections.Counter[nn.Module] = collections.Counter()
        self._placeholders = {entry: entry.placeholder(device) for entry in entries if not entry.is_buffer}
        self._linears = linear.route_linears(subject.model, lambda *_: None)

    def run(self, feed: Any) -> Trace:
        subject, tracker = self._subject, self._tracker
        buffers = {entry: self._materialize(entry) for entry in self._entries if entry.is_buffer}
        initial = {entry: tensor.clone() for entry, tensor in buffers.items()}
        for entry, tensor in (self._placeholders | buffers).items():
            entry.bind(tensor)
        forwards = {module: patches.intercept(module, module.forward, self._linear) for module in self._linears}
        for unit in subject.units:
            forwards[unit] = patches.intercept(unit, forwards.get(unit, unit.forward), self._call)
        no_checkpointing = patches.NoCheckpointing()
        with (
            patches.attributes({module: {"forward": forward} for module, forward in forwards.items()}),
            modeling.without_caches(modeling.configs_with_caches(subject.model)),
            no_checkpointing.applied(),
            self._fixed_random(),
            torch.enable_grad(),
            ValueReads(tracker),
            tracker,
        ):
            output = subject.task.run(feed, self._place, True)
            tracker.need_values(trees.tensors_of((output, subject.task.score(output, None))))
        self._trace.uses_checkpointing = no_checkpointing.was_asked_for
        for entry, tensor in buffers.items():
            now = entry.bound()
            # A cache that a module builds again from constants is no state.
            is_state = now is not tensor and now is not None and (entry.persistent or tracker.sources_of([now]))
            if is_state or not torch.equal(tensor.nan_to_num(), initial[entry].nan_to_num()):
                self._trace.changed_buffers.add(entry.name)
        return self._trace

    @contextlib.contextmanager
    def _fixed_random(self) -> Iterator[None]:
        """All ranks must take the same path, and the program's own random numbers must stay as they are."""
        host = patches.HostRandom()
        with host.forked(), torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            host.seed(0)
            torch.default_generator.manual_seed(0)
            if self._device.type == "cuda":
                torch.cuda.default_generators[self._device.index].manual_seed(0)
            before = host.snapshot()
            yield
            self._trace.uses_host_random = host.snapshot() != before

    def _place(self, tensor: Tensor) -> Tensor:
        with self._tracker.paused():
            return self._tracker.mark(tensor.detach().to(self._device, copy=True), Input())

    def _materialize(self, entry: Entry) -> Tensor:
        with self._tracker.paused():
            tensor = self._subject.stand_in(entry).detach().to(self._device, entry.absent.dtype, copy=True)
        if entry.persistent:
            return self._tracker.mark(tensor, entry.name)
        self._tracker.mark_constant(tensor, entry.name)
        return tensor

    def _linear(self, module: nn.Module, forward: patches.Forward, args: Any, kwargs: Any) -> Any:
        own = {entry.name for entry in self._subject.state.within(module)}
        with patches.replaced(self._tracker, "in_linear", own):
            return forward(*args, **kwargs)

    def _call(self, unit: nn.Module, forward: patches.Forward, args: Any, kwargs: Any) -> Any:
        tracker, trace = self._tracker, self._trace
        if tracker.call is not None:
            return forward(*args, **kwargs)
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise InputError(
                f"{self._subject.units[unit]} is called inside a torch.autograd.Function, as in a reversible network. "
                "Its backward pass would run modules that are on other stages"
            )
        index = len(trace.calls)
        self._counts[unit] += 1
        name = self._subject.units[unit] + (f"#{self._counts[unit]}" if self._counts[unit] > 1 else "")
        call = Call(name, unit, self._attributes.get(index, []))
        trace.calls.append(call)
        tensors, reachable = call.reachable(args, kwargs)
        tracker.findings.reads[index] |= tracker.sources_of(tensors)
        tracker.findings.between |= tracker.sources_of(tensors)
        recorder = Recorder(reachable)
        before = {module: dict(vars(module)) for module in unit.modules()}
        parameters = [entry for entry in self._subject.state.within(unit) if not entry.is_buffer]
        for entry in parameters:
            entry.bind(entry.dress(self._materialize(entry).requires_grad_(entry.absent.requires_grad)))
        tracker.call = index
        try:
            result = forward(*args, **kwargs)
        except InputError as error:
            raise InputError(f"in {name}, {error}") from None
        line = recorder.finish(call.with_attributes(result))
        tracker.need_values(recorder.tensors)
        for entry in parameters:
            entry.bind(self._placeholders[entry])
        with tracker.paused():
            outputs = [self._export(tensor, Output(index, slot)) for slot, tensor in enumerate(recorder.tensors)]
            self._note_attributes(index, before)
            trace.outputs.append([_keepsake(tensor) for tensor in outputs])
        trace.records.append(line)
        tracker.call, tracker.position = None, index + 1
        return call.take_attributes(Record.parse(line).restore(name, outputs, reachable, recorder.others))

    def _export(self, tensor: Tensor, output: Output) -> Tensor:
        """A copy without the unit's graph, and without the parameters that the graph holds."""
        if tensor.layout != torch.strided:
            raise InputError(f"{self._trace.calls[output.call].name} returns a sparse tensor, which cannot be sent")
        if (state := getattr(tensor, "state", None)) is not None:
            tensor = self._materialize(self._subject.state.entries[state])
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        return self._tracker.mark(leaf.clone(memory_format=torch.contiguous_format), output)

    def _note_attributes(self, index: int, before: dict[nn.Module, dict[str, Any]]) -> None:
        for module, old in before.items():
            for key, value in vars(module).items():
                for tensor in trees.tensors_of(value) if value is not old.get(key) else []:
                    if Inside(index) in self._tracker.sources_of([tensor]):
                        self._tracker.mark(tensor, Inside(index, (module, key)))


def _keepsake(tensor: Tensor) -> Tensor:
    device = "meta" if tensor.is_floating_point() and tensor.numel() > _LARGEST_KEPT else "cpu"
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
