"""A model that has been cut into layers, as python/native/model.cc presents it to the engine."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sluice import trees
from sluice.hf import modeling
from sluice.hf.decoder import Decoder
from sluice.replay import dry_run, fused, linear, patches
from sluice.replay.layers import Layering
from sluice.replay.placeholder import Placeholder
from sluice.replay.stage import Message, Pass, Stage
from sluice.replay.state import Entry, State
from sluice.replay.units import find_units
from sluice.values import Values


class Program:
    def __init__(
        self,
        values: Values,
        task: dry_run.Task,
        sample: Any,
        device: torch.device,
        precision: torch.dtype,
        cut_inside: Sequence[str] = (),
        compile: Callable[[patches.Forward], patches.Forward] | None = None,
    ) -> None:
        """Makes the dry run on `device`, with the feed `sample`. `compile`, if given, wraps each unit's `forward`."""
        self.values = values
        self.model = model = values.model
        self.state: State = values.state
        self.task = task
        self.decoder = Decoder(model)
        self.units = find_units(model, cut_inside)
        self.active: Pass | None = None
        self.host_random = patches.HostRandom()
        self.eval_mode = {module: {"training": False} for module in model.modules()}
        self._precision = precision
        self._sample, self._device = sample, device
        self._configs = modeling.configs_with_caches(model)
        self._placeholders: dict[Entry, Tensor] = {}
        # A compiled module would trace the code that decides which units to compute.
        self._uncompiled = {each: {"_compiled_call_impl": None} for each in model.modules() if each._compiled_call_impl}
        self.trace = self._timing_trace = self._run_dry(sample, device)
        self.layering = Layering(self.trace, self.state, precision)
        self.layers = self.layering.layers
        declared = {each.name for layer in self.layers for each in layer.declarations}
        # What the engine holds. The rest are constant buffers, which every rank keeps.
        self.entries = [entry for entry in self.state.entries.values() if entry.name in declared]
        self._constants = [entry for entry in self.state.entries.values() if entry.name not in declared]
        self.calls_of: dict[nn.Module, list[int]] = {}
        for index, call in enumerate(self.trace.calls):
            self.calls_of.setdefault(call.module, []).append(index)
        forwards = linear.route_linears(model, self._matmul)
        # The compiler fuses the model's own operations.
        forwards |= {} if compile else fused.route_norms(model, self._norm)
        self.functions = None if compile else fused.Functions(model)
        for unit in self.units:
            own = forwards.get(unit, unit.forward)
            forwards[unit] = patches.intercept(
                unit, compile(own) if compile and unit in self.calls_of else own, self._call
            )
        self._patches = {module: {"forward": forward} for module, forward in forwards.items()}

    @contextlib.contextmanager
    def engaged(self, device: torch.device) -> Iterator[None]:
        """The engine may run passes only meanwhile. The model is left with placeholders for its parameters."""
        for entry, tensor in self.placeholders_on(device).items():
            entry.bind(tensor)
        with (
            patches.attributes(self._patches),
            patches.attributes(self._uncompiled),
            modeling.without_caches(self._configs),
        ):
            yield

    def engage_for_good(self) -> None:
        """For a model that nothing but the engine calls."""
        self._engagement = self.engaged(self._device)
        self._engagement.__enter__()

    def placeholders_on(self, device: torch.device) -> dict[Entry, Tensor]:
        """If the last pass was on another device, also binds them, and moves the constant buffers."""
        if not self._placeholders or device != self._device:
            self._device = device
            self._placeholders = {entry: entry.placeholder(device) for entry in self.entries}
            for entry, tensor in self._placeholders.items():
                entry.bind(tensor)
            for entry in self._constants:
                if (constant := entry.bound()) is not None:
                    entry.bind(constant.to(device))
        return self._placeholders

    def stage(self, tensors: dict[int, list[Tensor]], device: str) -> Stage:
        return Stage(self, tensors, torch.device(device))

    def initial_value(self, name: str, seed: int) -> Tensor:
        return self.values.value(self.state.entries[name], seed)

    def sample_input(self, layer: int, feed: Any) -> Message:
        """What a stage that begins with `layer` would receive, for timing it. Large tensors have random values."""
        tokens = trees.tensors_of(feed)
        if tokens and [each.shape for each in tokens] != [each.shape for each in trees.tensors_of(self._sample)]:
            self._sample, self._timing_trace = feed, self._run_dry(feed, tokens[0].device)
        trace, device, crossing = self._timing_trace, self._device, self.layering.crossing(layer)
        generator = torch.Generator()

        def filled(kept: Tensor) -> Tensor:
            values = torch.randn(kept.shape, generator=generator) if kept.is_meta else kept.detach()
            return values.to(device, kept.dtype, copy=True).requires_grad_(kept.requires_grad)

        records = "\n".join(trace.records[: self.layers[layer].calls.start])
        return feed, records, tuple(crossing), tuple(filled(trace.outputs[call][slot]) for call, slot in crossing)

    def _run_dry(self, feed: Any, device: torch.device) -> dry_run.Trace:
        subject = dry_run.Subject(self.model, self.state, self.units, self.task, self.values.stand_in)
        mixed = self._precision != torch.float32 and device.type in ("cpu", "cuda")
        autocast = (
            torch.autocast(device.type, self._precision, cache_enabled=False) if mixed else contextlib.nullcontext()
        )
        # The dry run has bound tensors of its own.
        self._device, self._placeholders = device, {}
        with patches.attributes(self._uncompiled), autocast:
            return dry_run.trace(subject, feed, device)

    def _matmul(self, input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
        return self.active.matmul(input, weight, bias, transposed) if self.active else None

    def _norm(self, input: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        return self.active.context.norm(input, weight, epsilon, offset) if self.active else None

    def _call(self, unit: nn.Module, forward: patches.Forward, args: Any, kwargs: Any) -> Any:
        if self.active is None or Placeholder.computing is not None:
            return forward(*args, **kwargs)
        return self.active.call(unit, forward, args, kwargs)
