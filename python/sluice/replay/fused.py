"""Recognises the parts of a model that the engine computes in fewer operations: RMSNorm, RoPE and causal attention."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sluice.extension import native
from sluice.replay import patches
from sluice.replay.patches import Forward

# From the input, the weight, epsilon and what is added to the weight, to the output, or None to decline.
Norm = Callable[[Tensor, Tensor, float, float], Tensor | None]

# Only the code of `transformers` is recognised, since a trial cannot show all that unknown code might do.
_MODELS = "transformers.models."
_ROPE = "apply_rotary_pos_emb"


def route_norms(model: nn.Module, norm: Norm) -> dict[nn.Module, Forward]:
    """A new `forward` for each RMSNorm of `transformers`, which would take some twenty operations in the two passes."""

    def routed(module: Any, epsilon: float, offset: float) -> Forward:
        own = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            plain = len(args) == 1 and not kwargs and patches.are_plain(args[0])
            output = norm(args[0], module.weight, epsilon, offset) if plain else None
            return own(*args, **kwargs) if output is None else output

        return forward

    return {module: routed(module, *found) for module in model.modules() if (found := _as_rms_norm(module))}


def route_functions(model: nn.Module, is_on: Callable[[], bool]) -> dict[ModuleType, dict[str, Forward]]:
    """By Python module and name, functions to put in place of those that the model calls. They differ while `is_on()`."""
    files = {sys.modules[name] for each in model.modules() if (name := type(each).__module__).startswith(_MODELS)}
    routed = {file: {_ROPE: _routed_rope(own, is_on)} for file in files if _is_rope(own := getattr(file, _ROPE, None))}
    attention = _routed_attention(functional.scaled_dot_product_attention, is_on)
    return routed | {functional: {"scaled_dot_product_attention": attention}}


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _as_rms_norm(module: nn.Module) -> tuple[float, float] | None:
    """The module's epsilon and the offset of its weight. Names mislead, so the module is tried on a small input."""
    kind, weight = type(module), module._parameters.get("weight")
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if (
        not (str(getattr(kind.forward, "__module__", "")).startswith(_MODELS) and kind.__name__.endswith("Norm"))
        or "forward" in vars(module)
        or len(inspect.signature(module.forward).parameters) != 1
        or weight is None
        or weight.ndim != 1
        or [id(each) for each in (*module.parameters(), *module.buffers(), *module.children())] != [id(weight)]
        or not isinstance(epsilon, float)
        or epsilon <= 0
    ):
        return None
    rows = _random(7, len(weight))
    # In the second half of the rows, epsilon is as large as the mean square.
    gains, x = rows[0], torch.stack([rows[1:4] + 1, rows[4:] * epsilon**0.5])
    try:
        with patches.replaced(module, "_parameters", module._parameters | {"weight": gains}), torch.no_grad():
            output = module.forward(x)
    except (RuntimeError, ValueError, IndexError):
        return None
    if isinstance(output, Tensor) and (output.shape, output.dtype) == (x.shape, x.dtype):
        for offset in (0.0, 1.0):
            if torch.allclose(output, functional.rms_norm(x, gains.shape, gains + offset, epsilon), atol=1e-5):
                return epsilon, offset
    return None


def _is_rope(function: Any) -> bool:
    """Whether it turns the two halves of each query and key head, and not neighbouring elements as some models do."""
    if function is None:
        return False
    values = _random(4, 2, 3, 5, 8)
    heads, cosines, sines = values[:2], values[2, :, 0], values[3, :, 0]
    try:
        output = torch.stack(function(*heads, cosines, sines))
    except (RuntimeError, ValueError, IndexError, TypeError):
        return False
    expected = native.rotate(heads, cosines[:, None], sines[:, None])
    return expected is not None and output.shape == expected.shape and torch.allclose(output, expected, atol=1e-5)


def _routed_rope(own: Any, is_on: Callable[[], bool]) -> Forward:
    @functools.wraps(own)
    def rope(*args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 4 and not kwargs and patches.are_plain(*args) and is_on()
        if plain and [each.ndim for each in args] == [4, 4, 3, 3]:
            tables = [each.unsqueeze(1) for each in args[2:]]
            results = tuple(native.rotate(each, *tables) for each in args[:2])
            if all(each is not None for each in results):
                return results
        return own(*args, **kwargs)

    return rope


def _routed_attention(own: Any, is_on: Callable[[], bool]) -> Forward:
    @functools.wraps(own)
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        plain = attn_mask is None and not dropout_p and is_causal is True and options.keys() <= {"scale", "enable_gqa"}
        if plain and patches.are_plain(query, key, value) and is_on():
            output = native.causal_attention(query, key, value, options.get("scale"), bool(options.get("enable_gqa")))
            if output is not None:
                return output
        return own(query, key, value, attn_mask, dropout_p, is_causal, **options)

    return attend
