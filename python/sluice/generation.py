"""The arguments and results of `generate`, which a pipeline and a driver share. docs/sampling.md describes them."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from sluice.errors import InputError

Tokens = Sequence[int] | Tensor


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A prompt with settings of its own. Those that are None are the call's."""

    tokens: Tokens
    samples: int | None = None
    seed: int | None = None
    max_tokens: int | None = None


@dataclasses.dataclass(frozen=True)
class Completion:
    """`tokens` includes any stop token. `log_probabilities` are the model's own, as a training pass gives them."""

    prompt: list[int]
    tokens: list[int]
    log_probabilities: list[float]
    stopped: bool


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, which are the fields of `Request`."""

    samples: int
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop_tokens: int | Iterable[int]
    seed: int | None
    adapters: bool
    max_running: int
    cache_bytes: int | None


@dataclasses.dataclass
class Request:
    """A call of `generate`, with the types that python/native/generation.cc reads."""

    prompts: Any
    samples: int = 1
    max_tokens: int = 100
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_tokens: Any = ()
    seed: int | None = None
    adapters: bool = True
    max_running: int = 256
    cache_bytes: int | None = None

    def prepared(self, default_seed: int) -> "Request":
        if isinstance(self.prompts, str | Prompt) or not isinstance(self.prompts, Iterable):
            raise InputError("generate takes a list of prompts, each a list of token ids")
        given = [each if isinstance(each, Prompt) else Prompt(each) for each in self.prompts]
        return dataclasses.replace(
            self,
            prompts=[
                Prompt(
                    _token_list(each.tokens, "a prompt"),
                    _whole(self.samples if each.samples is None else each.samples, "samples", 31),
                    None if each.seed is None else _seed(each.seed),
                    None if each.max_tokens is None else _whole(each.max_tokens, "max_tokens"),
                )
                for each in given
            ],
            max_tokens=_whole(self.max_tokens, "max_tokens"),
            temperature=float(self.temperature),
            top_k=_whole(self.top_k, "top_k"),
            top_p=float(self.top_p),
            stop_tokens=_token_list(
                [self.stop_tokens] if isinstance(self.stop_tokens, int) else self.stop_tokens, "stop_tokens"
            ),
            seed=_seed(default_seed if self.seed is None else self.seed),
            max_running=_whole(self.max_running, "max_running"),
            cache_bytes=None if self.cache_bytes is None else _whole(self.cache_bytes, "cache_bytes"),
        )

    def completions(self, results: list[tuple[list[int], list[float], bool]]) -> list[Completion]:
        prompts = [each.tokens for each in self.prompts for _ in range(each.samples)]
        return [Completion(prompt, *result) for prompt, result in zip(prompts, results, strict=True)]


class Seeds:
    """Seeds for calls that give none. Each call draws anew, and a job that resumes from a step draws the same."""

    def __init__(self) -> None:
        self._step = self._calls = 0

    def next(self, step: int) -> int:
        self._step, self._calls = step, self._calls + 1 if step == self._step else 1
        return step << 32 | self._calls


def as_batch(completions: Sequence[Completion]) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and the sampled log-probabilities, each [completions, length]. Only new tokens are targets."""
    if not completions:
        raise InputError("as_batch needs at least one completion")
    inputs = torch.zeros(
        len(completions), max(len(each.prompt) + len(each.tokens) for each in completions) - 1, dtype=torch.int64
    )
    targets, sampled = torch.full_like(inputs, -100), torch.zeros(inputs.shape)
    for row, each in enumerate(completions):
        start, end = len(each.prompt) - 1, len(each.prompt) + len(each.tokens) - 1
        inputs[row, :end] = torch.tensor((each.prompt + each.tokens)[:-1])
        targets[row, start:end] = torch.tensor(each.tokens)
        sampled[row, start:end] = torch.tensor(each.log_probabilities)
    return inputs, targets, sampled


def _whole(value: Any, name: str, bits: int = 63) -> int:
    if not hasattr(value, "__index__") or abs(operator.index(value)) >= 2**bits:
        raise InputError(f"{name} must be a whole number below 2**{bits}, not {value!r}")
    return operator.index(value)


def _seed(value: Any) -> int:
    return _whole(value, "a seed", 64) % 2**64


def _token_list(tokens: Any, name: str) -> list[int]:
    items = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list of token ids, not a {type(items).__name__}")
    return [_whole(item, f"each token of {name}", 31) for item in items]
