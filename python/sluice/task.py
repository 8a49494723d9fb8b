"""Calls a user's model and loss on a microbatch."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sluice import batches, trees
from sluice.batches import Microbatch
from sluice.errors import InputError
from sluice.extension import native
from sluice.replay import patches
from sluice.replay.records import Record, Recorder

# From the model's output and the microbatch, to a mean over its samples, or to a sum and its weight.
Loss = Callable[[Any, Any], Tensor | tuple[Tensor, Tensor | float]]
_IGNORED = -100


class ModelTask:
    """Every rank has the batch, so a feed is only a microbatch's index and the batch's fingerprint."""

    def __init__(self, model: nn.Module, loss: Loss | None) -> None:
        self._model = model
        self._loss = loss
        self._taken = None if loss is None else inspect.signature(model.forward).parameters
        self._parts: list[Microbatch] = []
        self._fingerprint = 0
        self._predicts = False
        self._microbatch: Microbatch = ()
        # The weight of the first mean cross-entropy that the model has computed.
        self._counted: Tensor | None = None

    @contextlib.contextmanager
    def holding(self, parts: list[Microbatch], predicts: bool = False) -> Iterator[list[tuple[int, int]]]:
        """Yields the feeds. With `predicts`, the last layer returns the model's output, and no loss is computed."""
        self._parts, self._fingerprint, self._predicts = parts, batches.fingerprint(parts), predicts
        try:
            yield [(index, self._fingerprint) for index in range(len(parts))]
        finally:
            self._parts, self._microbatch, self._counted = [], (), None

    def run(self, feed: Any, place: Callable[[Tensor], Tensor], scored: bool) -> Any:
        index, fingerprint = feed
        if fingerprint != self._fingerprint:
            raise InputError(
                "the ranks were given different batches. Every rank must pass the same one, so seed the shuffling and "
                "any noise alike on all ranks, and use no DistributedSampler"
            )
        self._microbatch, self._counted = trees.map_tensors(self._parts[index], place), None
        args, kwargs = self._arguments()
        with contextlib.ExitStack() as stack:
            for name in ("cross_entropy", "nll_loss") if scored and self._loss is None else ():
                stack.enter_context(patches.replaced(functional, name, self._counting(getattr(functional, name))))
            return self._model(*args, **kwargs)

    def score(self, output: Any, context: native.Context | None) -> Any:
        if context is None:
            # Rank 0 can rebuild only the kinds of container that it has seen.
            Recorder([]).finish(output)
        if self._predicts:
            recorder = Recorder([])
            return torch.zeros(()), torch.zeros(()), recorder.finish(output), tuple(recorder.tensors)
        if self._loss is None:
            return self._own_loss(output)
        result = self._loss(output, self._microbatch)
        total, weight = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise InputError("loss must return a scalar tensor that is a mean, or a scalar sum and its weight")
        if weight is None:
            weight = batches.count_samples(self._microbatch)
            total = _wide(total) * weight
        return _wide(total), torch.as_tensor(weight, dtype=torch.float64).detach()

    @staticmethod
    def join_outputs(results: list[Any]) -> Any:
        """The model's output for a whole batch, from the last layer's outputs under `predicts`."""
        records = [Record.parse(line) for _, _, line, _ in results]
        parts = list(zip(*(tensors for *_, tensors in results), strict=False))
        if any(record.result != records[0].result for record in records) or any(
            each.shape[1:] != part[0].shape[1:] for part in parts for each in part
        ):
            raise InputError("the microbatches' outputs differ in shape or structure, so they cannot be joined")
        joined = [torch.cat(part) if part[0].ndim > 0 else torch.stack(part) for part in parts]
        return records[0].restore("the model", joined, [])

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With a loss of the user's, the model gets only what its `forward` takes. The rest is for the loss."""
        given, taken = self._microbatch, self._taken
        kinds = [each.kind for each in (taken or {}).values()]
        if isinstance(given, dict):
            takes_all = taken is None or inspect.Parameter.VAR_KEYWORD in kinds
            return (), {key: value for key, value in given.items() if takes_all or key in (taken or {})}
        if taken is None or inspect.Parameter.VAR_POSITIONAL in kinds:
            return given, {}
        return given[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)], {}

    def _counting(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Which labels count is the model's own business: it may shift them, mask them or weigh their classes."""

        def counted(input: Tensor, target: Tensor, weight: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
            result = function(input, target, weight, *args, **kwargs)
            if self._counted is None and not target.is_floating_point():
                valid = target != (args[1] if len(args) > 1 else kwargs.get("ignore_index", _IGNORED))
                self._counted = valid.sum() if weight is None else (weight.detach()[target * valid] * valid).sum()
            return result

        return counted

    def _own_loss(self, output: Any) -> tuple[Tensor, Tensor]:
        mean = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        mean = mean[0] if isinstance(mean, tuple | list) and mean else mean
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            raise InputError(
                "the model's output has no scalar `loss`. Put labels in the batch, or give Pipeline a loss"
            )
        named = self._microbatch if isinstance(self._microbatch, dict) else {}
        weight, labels = self._counted, named.get("labels")
        if weight is None and isinstance(labels, Tensor) and not labels.is_floating_point():
            weight = (labels != _IGNORED).sum()
        if weight is None:
            weight = torch.tensor(batches.count_samples(self._microbatch))
        # With this argument, `transformers` divides the sum by it and not by the microbatch's own count.
        total = _wide(mean) * named.get("num_items_in_batch", weight)
        # The mean over no labels is NaN.
        return torch.where(weight > 0, total, 0), weight


def _wide(loss: Tensor) -> Tensor:
    """A sum over many tokens would be rounded, or overflow, in 16 bits."""
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
