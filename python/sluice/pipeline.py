"""Trains any torch.nn.Module across the ranks of a job."""

import contextlib
import dataclasses
import math
import os
import pathlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Self, Unpack

import torch
from torch import Tensor, nn

from sluice import batches, errors, export, optimizers
from sluice import settings as keys
from sluice.errors import InputError
from sluice.generation import Completion, Options, Prompt, Request, Seeds, Tokens
from sluice.optimizers import AdamW, OptimizerFactory, SchedulerFactory, TorchOptimizer
from sluice.plan_text import describe_plan
from sluice.rank import Rank
from sluice.replay.program import Program
from sluice.replay.state import bind_all
from sluice.results import Evaluation, Plan, StepResult, Verification
from sluice.task import Loss, ModelTask
from sluice.values import Values

PathLike = str | os.PathLike[str]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_EXTRA_FILE = "extra.pt"


class Pipeline:
    """One rank's part of a pipelined model. All ranks make the same calls, in the same order, with the same batches.

    The pipeline takes the model over: afterwards the model has only this rank's parameters, and the others are on the
    meta device. docs/python.md describes the options.
    """

    def __init__(
        self,
        model: nn.Module,
        sample: Any,
        *,
        loss: Loss | None = None,
        optimizer: AdamW | OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        weights: PathLike | None = None,
        microbatches: int = 4,
        schedule: str = "auto",
        clip_norm: float | None = 1.0,
        data: int | None = None,
        shard: bool | None = None,
        split: Sequence[int] | None = None,
        chunks: int | None = None,
        max_outstanding: int | None = None,
        recompute: bool | None = None,
        offload: bool | None = None,
        offload_optimizer: bool | None = None,
        memory_limit: int | str | None = None,
        precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
        device: str | torch.device = "auto",
        seed: int | None = None,
        compile: bool = False,
        cut_inside: Sequence[str] = (),
        settings: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            raise InputError("give Pipeline the model itself, and ask for data parallelism with data=")
        # What torch.compile() returns holds the model under this name.
        self.model: nn.Module = getattr(model, "_orig_mod", model)
        compile = compile or self.model is not model or any(each._compiled_call_impl for each in model.modules())
        optimizer = AdamW() if optimizer is None else optimizer
        self._torch = _bridge(optimizer, scheduler)
        kind = str(device).partition(":")[0]
        arguments = keys.as_arguments(
            {
                "schedule.microbatches": microbatches,
                "schedule.kind": schedule,
                "schedule.chunks": chunks,
                "schedule.max_outstanding": max_outstanding,
                "schedule.recompute": recompute,
                "schedule.offload": offload,
                "schedule.memory_limit": None if memory_limit is None else str(memory_limit),
                "parallel.data": data,
                "parallel.split": split and list(split),
                "optimizer.clip_norm": clip_norm or 0,
                "optimizer.shard": shard,
                "optimizer.offload": offload_optimizer,
                "train.device": kind if kind in ("auto", "cuda") else "cpu",
                "train.precision": precision,
                "train.seed": seed,
                **(optimizer.settings() if isinstance(optimizer, AdamW) else {}),
                **(settings or {}),
            }
        )
        arguments = self._complete(arguments + keys.overrides())
        self._precision = _DTYPES.get(keys.value_of("train.precision", arguments) or "", torch.float32)
        self._task = ModelTask(self.model, loss)
        self._local: dict[str, Tensor] = {}
        self._reached: set[str] | None = None
        self._accumulating = False
        self._recovers = False
        self._seeds = Seeds()
        values = Values(self.model, None if weights is None else os.fspath(weights))
        _check_files(values, weights)
        try:
            self._rank = Rank(arguments, "" if kind in ("auto", "cuda", "cpu") else kind)
        except InputError as error:
            raise keys.reworded(error) from None
        self._job = self._rank.job
        self.rank, self.world_size = self._rank.rank, self._rank.world_size
        self.device = torch.device(self._job.device)
        try:
            self._start(values, sample, arguments, [cut_inside] if isinstance(cut_inside, str) else cut_inside, compile)
        except BaseException as error:
            self._rank.fail(error)
            self._rank.close()
            for entry in values.state.entries.values():
                entry.bind(entry.absent if entry.original is None else entry.original)
            raise

    def forward_backward(self, batch: Any, *, more_before_step: bool = False) -> None:
        """Adds the batch's gradients to those since the last `step`.

        `more_before_step` spares data-parallel replicas an all-reduce if another call will come first.
        """
        with self._feeding(batch) as feeds:
            self._job.forward_backward(feeds, more_before_step)
        self._reached, self._accumulating = None, True

    def step(self) -> StepResult:
        """Updates the parameters from the gradient of the mean loss since the last step, after clipping it."""
        with self._calling():
            if not self._accumulating:
                raise InputError("step() needs a forward_backward() before it")
            lr = None
            if self._torch is not None:
                reached, lr = self._job.reached(self._torch.learning_rate())
                self._torch.reached = set(reached)
            result = StepResult.of(self._job.step())
        self._reached, self._accumulating = set(), False
        return result if lr is None else dataclasses.replace(result, lr=lr)

    def zero_grad(self) -> None:
        """Forgets the gradients since the last step. `step` does so by itself."""
        with self._calling():
            self._job.zero_gradients()
        self._reached, self._accumulating = set(), False

    def evaluate(self, batch: Any) -> Evaluation:
        """The batch's loss, in eval mode and without gradients."""
        with self._feeding(batch) as feeds:
            total, weight, _ = self._job.forward(feeds, False)
        return Evaluation(total, weight)

    def predict(self, batch: Any) -> Any:
        """The model's output in eval mode, on rank 0's CPU, and None elsewhere. Scalars come for each microbatch."""
        with self._feeding(batch, predicts=True) as feeds:
            results = self._job.forward(feeds, True)[2]
        return ModelTask.join_outputs(results) if results else None

    def generate(self, prompts: Iterable[Tokens | Prompt], **options: Unpack[Options]) -> list[Completion]:
        """Samples from a causal language model of `transformers`. Every rank gets each prompt's samples in order."""
        if obstacle := self._program.decoder.obstacle:
            raise InputError(f"this model cannot generate on a pipeline: {obstacle}")
        request = Request(prompts, **options).prepared(self._seeds.next(self.steps))
        with self._calling(), self._engaged():
            return request.completions(self._job.generate(request))

    def verify(self, batch: Any, tolerance: float = 1e-4) -> Verification:
        """Compares the batch's loss and gradients with those of the uncut model, which rank 0 must have room for."""
        if self._accumulating:
            raise InputError("verify() would discard the gradients, so call step() or zero_grad() first")
        buffers = [
            self._local[each.name] for each in self._program.entries if each.is_buffer and each.name in self._local
        ]
        before = [buffer.clone() for buffer in buffers]
        with self._feeding(batch) as feeds:
            ok, text = self._job.verify(feeds, tolerance)
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)
        self._program.placeholders_on(self.device)
        bind_all(self._program.entries, self._local)
        return Verification(ok, text)

    def gradient(self, name: str) -> Tensor | None:
        """What `step` would use before clipping, whole on rank 0. None elsewhere, and for a parameter without one."""
        entry = self._program.state.by_key.get(name)
        with self._calling():
            if entry is not None and entry.name not in self._reached_names():
                return None
            return self._job.fetch_gradient(entry.name if entry else name)

    def state_dict(self) -> dict[str, Any]:
        """The whole model's state on rank 0's CPU, with its own keys and dtypes. It is empty on other ranks."""
        whole = {}
        with self._calling():
            for entry in (each for each in self._program.entries if each.persistent):
                if (tensor := self._job.fetch_parameter(entry.name)) is not None:
                    whole[entry.name] = tensor.to(entry.absent.dtype)
        if self.rank != 0:
            return {}
        bind_all(self._program.entries, whole)
        try:
            return self.model.state_dict()
        finally:
            bind_all(self._program.entries, self._local)

    def save(self, folder: PathLike, extra: Any = None, *, frozen: bool = True) -> None:
        """Writes a checkpoint that any layout can load. `load` returns rank 0's `extra`, such as a data position."""
        files = {} if extra is None else {_EXTRA_FILE: optimizers.serialize(extra, "extra")}
        with self._calling():
            self._job.save(os.path.abspath(folder), files, not frozen)

    def load(self, folder: PathLike, *, weights_only: bool = False) -> Any:
        """Restores the weights, the optimizer, its scheduler and the count of steps. Returns the `extra` of `save`."""
        with self._calling():
            files = self._job.load(os.path.abspath(folder), weights_only)
        self._reached, self._accumulating = set(), False
        return optimizers.deserialize(files[_EXTRA_FILE]) if _EXTRA_FILE in files else None

    def recover(self, folder: PathLike, *, frozen: bool = True) -> Any:
        """Turns on `snapshot`, and loads the newest that this job took before it was restarted. Returns its `extra`.

        `folder` belongs to this job alone, and gets one small file. With no snapshot, nothing is loaded.
        """
        with self._calling():
            if self._recovers:
                raise InputError("recover() has been called already")
            files = self._job.recover(os.path.abspath(folder), not frozen)
        self._recovers = True
        if files is None:
            return None
        self._reached, self._accumulating = set(), False
        return optimizers.deserialize(files[_EXTRA_FILE]) if _EXTRA_FILE in files else None

    def snapshot(self, extra: Any = None) -> bool:
        """Call it after each `step`. If a snapshot is due, keeps the state and `extra` in host memory, and says so."""
        files = {} if extra is None else {_EXTRA_FILE: optimizers.serialize(extra, "extra")}
        with self._calling():
            if not self._recovers:
                raise InputError("snapshot() needs a recover() before it")
            return self._job.snapshot(files)

    def export(self, folder: PathLike, dtype: torch.dtype | None = None) -> None:
        """Writes a folder for the model's `from_pretrained`: for a `peft` model, that of its adapter."""
        with self._calling():
            export.export(self._rank, self._program, pathlib.Path(folder).absolute(), dtype)

    def set_learning_rate(self, lr: float) -> None:
        """Sets the rate of all parameters. With sluice.AdamW, it replaces warm-up and decay."""
        with self._calling():
            self._job.set_learning_rate(lr)
        for group in (group for each in self.optimizers for group in each.param_groups):
            group["lr"] = lr

    @property
    def steps(self) -> int:
        """The number of steps so far, including those before a checkpoint that was loaded."""
        return self._job.steps if self._rank.is_open else self._steps_at_close

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """What `optimizer` returned on this rank. It is empty for sluice.AdamW, and if the rank updates nothing."""
        return self._torch.optimizers if self._torch else []

    @property
    def schedulers(self) -> list[torch.optim.lr_scheduler.LRScheduler]:
        return list(self._torch.schedulers.values()) if self._torch else []

    def close(self) -> None:
        """Waits for all ranks, and frees the gradients and the optimizer. The model keeps this rank's parameters."""
        if not self._rank.is_open:
            return
        self._steps_at_close = self._job.steps
        own = {name: tensor.detach() for name, tensor in self._local.items()}
        for entry in self._program.entries:
            if entry.name in own and not entry.is_buffer:
                own[entry.name] = nn.Parameter(own[entry.name].to(entry.absent.dtype), entry.absent.requires_grad)
        bind_all(self._program.entries, own)
        self._local, self._torch = {}, None
        self._rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._rank.fail(error)
        self.close()

    def _complete(self, arguments: list[str]) -> list[str]:
        """Fills in the settings that follow from the model, and refuses those that its optimizer would ignore."""
        shared = ("optimizer.clip_norm=", "optimizer.shard=", "optimizer.offload=")
        for each in arguments if self._torch else []:
            if each.startswith(("optimizer.", "train.steps=")) and not each.startswith(shared):
                raise InputError(
                    f"{each.partition('=')[0]} is for sluice.AdamW, but this pipeline has a torch.optim optimizer"
                )
        if keys.value_of("train.precision", arguments) not in (None, "auto"):
            return arguments
        dtypes = {each.dtype for each in self.model.parameters()}
        return [
            *arguments,
            "train.precision=" + next((name for name in ("bf16", "fp16") if _DTYPES[name] in dtypes), "fp32"),
        ]

    def _start(
        self, values: Values, sample: Any, arguments: list[str], cut_inside: Sequence[str], compile: bool
    ) -> None:
        job = self._job
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        parts = batches.cut(sample, job.microbatches * job.replicas)
        compiler = torch.compile if compile else None
        job.work("the dry run of the model")
        with self._task.holding(parts[:1]) as (feed,):
            self._program = program = Program(
                values, self._task, feed, self.device, self._precision, cut_inside, compiler
            )
            _check_depth(program, job.depth)
            recomputes = program.trace.uses_checkpointing and keys.value_of("schedule.recompute", arguments) is None
            with program.engaged(self.device):
                job.start(program, feed, math.ceil(len(parts) / job.replicas), self._torch, recomputes)
        self._local = {name: program.state.entries[name].dress(tensor) for name, tensor in job.local_tensors().items()}
        for entry in program.entries:
            entry.original = None
        bind_all(program.entries, self._local)
        self.plan: Plan = describe_plan(job.plan(), program)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        if not self._rank.is_open:
            raise InputError("the pipeline is closed")
        self._rank.listen()
        try:
            yield
        except BaseException as error:
            # A refusal leaves the job running. After anything else, the ranks may no longer be in step.
            if not isinstance(error, errors.Error) or self._job.failed:
                self._rank.fail(error)
            raise

    @contextlib.contextmanager
    def _engaged(self) -> Iterator[None]:
        if self.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(self.device.type):
            raise InputError('call the pipeline outside torch.autocast, and give it precision="bf16" or "fp16"')
        try:
            with self._program.engaged(self.device):
                yield
        finally:
            bind_all(self._program.entries, self._local)

    @contextlib.contextmanager
    def _feeding(self, batch: Any, predicts: bool = False) -> Iterator[list[tuple[int, int]]]:
        with self._calling():
            parts = batches.cut(batch, self._job.microbatches * self._job.replicas)
            with self._task.holding(parts, predicts) as feeds, self._engaged():
                yield feeds

    def _reached_names(self) -> set[str]:
        if self._reached is None:
            self._reached = set(self._job.reached(math.nan)[0])
        return self._reached


def _bridge(optimizer: AdamW | OptimizerFactory, scheduler: SchedulerFactory | None) -> TorchOptimizer | None:
    if isinstance(optimizer, AdamW):
        if scheduler is not None:
            raise InputError("scheduler needs a torch.optim optimizer; sluice.AdamW has warmup_steps and lr_schedule")
        return None
    if not callable(optimizer):
        raise InputError(
            "optimizer must be sluice.AdamW(...), or a function from a rank's parameters to an optimizer, such as "
            "lambda parameters: torch.optim.AdamW(parameters, lr=1e-4)"
        )
    if scheduler is not None and not callable(scheduler):
        raise InputError("scheduler must be a function from an optimizer to its scheduler")
    return TorchOptimizer(optimizer, scheduler)


def _check_files(values: Values, weights: PathLike | None) -> None:
    """As `from_pretrained` does, lets a model have a few new parameters, such as a classifier's head."""
    if values.files is None or not (missing := values.missing()):
        return
    shown = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if missing[3:] else "")
    if 2 * len(missing) > sum(not entry.is_buffer for entry in values.state.entries.values()):
        raise InputError(f"{weights}: is of another model: it lacks {shown}")
    warnings.warn(f"{weights} lacks {shown}, which will start untrained", stacklevel=3)


def _check_depth(program: Program, ranks: int) -> None:
    if (count := len(program.layers)) >= ranks:
        return
    why = program.layering.obstacles[:1] or ["name larger modules in cut_inside, or use fewer ranks"]
    raise InputError(f"the model can be cut into only {count} of the {ranks} stages that are needed: {why[0]}")
