"""Runs the model's `forward` for one microbatch on one stage, computing only that stage's calls."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sluice import trees
from sluice.errors import InputError
from sluice.extension import native
from sluice.replay import patches
from sluice.replay.placeholder import Placeholder
from sluice.replay.provenance import Input, Output
from sluice.replay.records import Record, Recorder
from sluice.replay.state import Entry
from sluice.replay.units import Call

if TYPE_CHECKING:
    from sluice.replay.program import Program

# What passes between layers: the feed, each earlier call's record on a line (empty if the call was not made),
# the call and slot of each tensor, and the tensors.
Message = tuple[Any, str, tuple[tuple[int, int], ...], tuple[Tensor, ...]]


class _Done(BaseException):
    """Ends the model's `forward` once the stage has nothing more to compute. `except Exception` does not catch it."""


class Stage:
    """Consecutive layers, with the engine's tensors for their declarations."""

    def __init__(self, program: "Program", tensors: dict[int, list[Tensor]], device: torch.device) -> None:
        self.program = program
        self.device = device
        self.bindings: dict[int, list[tuple[Entry, Tensor]]] = {}
        # The ids of the weights whose gradients come from the engine's matmul alone.
        self.routed: set[int] = set()
        for index, own in tensors.items():
            layer = program.layers[index]
            entries = [program.state.entries[each.name] for each in layer.declarations]
            self.bindings[index] = [(entry, entry.dress(tensor)) for entry, tensor in zip(entries, own, strict=True)]
            self.routed |= {id(tensor) for entry, tensor in self.bindings[index] if entry.name not in layer.direct}

    def run(self, context: native.Context, given: Any) -> Any:
        return Pass(self, context, (given, "", (), ()) if context.first_layer == 0 else given).run()


class Pass:
    def __init__(self, stage: Stage, context: native.Context, message: Message) -> None:
        self._stage = stage
        self.context = context
        self._program = program = stage.program
        self._layers = range(context.first_layer, context.end_layer)
        self._calls = range(program.layers[self._layers[0]].calls.start, program.layers[self._layers[-1]].calls.stop)
        self._is_last = context.end_layer == len(program.layers)
        self._feed, lines, slots, tensors = message
        self._records = lines.split("\n") if lines else []
        self._records += [""] * (self._calls.stop - len(self._records))
        # The real outputs so far, each with its version when it was returned.
        self._held = {Output(*slot): (tensor, tensor._version) for slot, tensor in zip(slots, tensors, strict=True)}
        self._counts: dict[nn.Module, int] = {}
        self._previous = -1
        # What each parameter is bound to between units. One that several of the layers use takes the first's tensor.
        self._between = {
            entry: tensor
            for index in reversed(self._layers)
            for entry, tensor in stage.bindings[index]
            if entry.name in program.layers[index].between
        }
        # A gradient that reaches such a parameter may come after those of earlier layers' outputs.
        self._all_reduce_from = max((index for index in self._layers if program.layers[index].between), default=0)
        self._placeholders = program.placeholders_on(stage.device)

    def run(self) -> Any:
        program, context = self._program, self.context
        with contextlib.ExitStack() as stack:
            stack.enter_context(patches.replaced(program, "active", self))
            stack.enter_context(patches.replaced(Placeholder, "computing", None))
            stack.enter_context(patches.NoCheckpointing().applied())
            if program.functions:
                stack.enter_context(program.functions.applied(self._stage.device))
            if program.trace.uses_host_random:
                stack.enter_context(program.host_random.forked())
            if not context.training:
                stack.enter_context(patches.attributes(program.eval_mode))
            if not context.adapters:
                stack.enter_context(patches.attributes(program.decoder.without_adapters))
            if context.decoded:
                stack.enter_context(program.decoder.engaged(context))
            if context.offloads:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            for entry, tensor in self._between.items():
                entry.bind(tensor)
                stack.callback(self._unbind, entry, tensor, self._placeholders[entry])
            self._seed("")
            with contextlib.suppress(_Done):
                if context.decoded:
                    output = program.decoder.logits(self._feed, context)
                else:
                    output = program.task.run(self._feed, self._place, self._is_last)
                if self._is_last:
                    result = output if context.decoded else program.task.score(output, context)
                    _refuse_placeholders(trees.tensors_of(result), "the loss")
                    return result
        return self._message()

    def matmul(self, input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
        return self.context.linear(input, weight, bias, transposed) if id(weight) in self._stage.routed else None

    def call(self, unit: nn.Module, forward: patches.Forward, args: Any, kwargs: Any) -> Any:
        program = self._program
        count = self._counts[unit] = self._counts.get(unit, 0) + 1
        indices = program.calls_of.get(unit, [])
        if count > len(indices):
            how = "did not run" if count == 1 else "ran less often"
            raise InputError(f"{program.units[unit]} runs on this microbatch, but {how} on the sample. {_ADVICE}")
        index = indices[count - 1]
        call = program.trace.calls[index]
        if index < self._previous:
            earlier = program.trace.calls[self._previous].name
            raise InputError(f"{call.name} runs after {earlier} on this microbatch, but before it on the sample")
        self._previous = index
        if index >= self._calls.stop:
            raise _Done
        result = (
            self._replay(index, call, args, kwargs)
            if index < self._calls.start
            else self._compute(index, call, forward, args, kwargs)
        )
        # The code between units then draws the same numbers, whether or not the unit drew any on this stage.
        self._seed(call.name + " after")
        return result

    def _replay(self, index: int, call: Call, args: Any, kwargs: Any) -> Any:
        if not self._records[index]:
            raise InputError(f"{call.name} runs on this stage's pass, but did not on the stage that has it. {_ADVICE}")
        record = Record.parse(self._records[index])
        tensors = [
            self._hand_over(Output(index, slot))
            if (index, slot) in self._held
            else Placeholder(
                like.shape, like.dtype, _CPU if like.on_cpu else self._stage.device, "the output of " + call.name
            )
            for slot, like in enumerate(record.slots)
        ]
        reachable = call.reachable(args, kwargs)[1] if record.refers else []
        return call.take_attributes(record.restore(call.name, tensors, reachable))

    def _compute(self, index: int, call: Call, forward: patches.Forward, args: Any, kwargs: Any) -> Any:
        layer = self._program.layering.layer_of[index]
        given, reachable = call.reachable(args, kwargs)
        _refuse_placeholders(given, call.name)
        recorder = Recorder(reachable)
        bindings = self._stage.bindings[layer]
        for entry, tensor in bindings:
            entry.bind(tensor)
        self._seed(call.name)
        Placeholder.computing = call.name
        try:
            result = forward(*args, **kwargs)
        except Exception as error:
            error.add_note(f"in {call.name}")
            raise
        finally:
            Placeholder.computing = None
            for entry, tensor in bindings:
                self._unbind(entry, tensor, self._between.get(entry, self._placeholders[entry]))
        line = self._records[index] = recorder.finish(call.with_attributes(result))
        _refuse_placeholders(recorder.tensors, call.name)
        outputs = self.context.boundary(tuple(recorder.tensors), layer, layer >= self._all_reduce_from)
        if not self._is_last:
            self._held.update({Output(index, slot): (tensor, tensor._version) for slot, tensor in enumerate(outputs)})
            if index + 1 == self._calls.stop:
                raise _Done
            outputs = tuple(self._hand_over(Output(index, slot)) for slot in range(len(outputs)))
        return call.take_attributes(Record.parse(line).restore(call.name, outputs, reachable, recorder.others))

    @staticmethod
    def _unbind(entry: Entry, tensor: Tensor, afterwards: Tensor) -> None:
        if entry.is_buffer and (now := entry.bound()) is not tensor:
            # The module has assigned a new tensor to its buffer.
            if now is None or now.shape != tensor.shape:
                raise InputError(f"the forward pass changes the shape of the buffer {entry.keys[0]}")
            tensor.data.copy_(now.detach())
        entry.bind(afterwards)

    def _hand_over(self, output: Output) -> Tensor:
        """The next stage must get an output as it was before the model changed it in place."""
        tensor = self._held[output][0]
        return tensor.clone() if output in self._program.trace.findings.changed and self._is_needed(output) else tensor

    def _is_needed(self, output: Output) -> bool:
        if self._is_last:
            return False
        last = self._program.layering.needed_until[output.call]
        # What a call returns beyond the sample's may be needed anywhere.
        return (
            len(last) != len(Record.parse(self._records[output.call]).slots) or last[output.slot] >= self._layers.stop
        )

    def _message(self) -> Message:
        # After a skipped call, as under LayerDrop, a later unit may need what the skipped one would have taken.
        skipped = not all(self._records[index] for index in self._calls)
        sent = {
            tuple(output): tensor
            for output, (tensor, version) in self._held.items()
            if (skipped or self._is_needed(output)) and tensor._version == version
        }
        return self._feed, "\n".join(self._records), tuple((call, slot) for call, slot in sent), tuple(sent.values())

    def _pack(self, tensor: Tensor) -> native.Kept | None:
        """No gradient flows through what is computed from a placeholder."""
        return None if isinstance(tensor, Placeholder) else self.context.keep(tensor)

    def _place(self, tensor: Tensor) -> Tensor:
        copy = Input() in self._program.trace.findings.changed
        return tensor.detach().to(self._stage.device, non_blocking=tensor.is_cpu, copy=copy)

    def _seed(self, name: str) -> None:
        key = self.context.seed(name)
        if self._program.trace.uses_host_random:
            self._program.host_random.seed(key)


_CPU = torch.device("cpu")
_ADVICE = "Give Pipeline a sample that runs every module, as often as any batch does"


def _unpack(kept: native.Kept | None) -> Tensor:
    assert kept is not None
    return kept.get()


def _refuse_placeholders(tensors: list[Tensor], user: str) -> None:
    for tensor in tensors:
        if isinstance(tensor, Placeholder):
            tensor.refuse(user)
