"""Recognises the parts of a model that the engine computes in fewer operations: RMSNorm, RoPE and causal attention."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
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
_ROPE, _ATTENTION = "apply_rotary_pos_emb", "scaled_dot_product_attention"
_OWN_ATTENTION = torch._C._nn.scaled_dot_product_attention


def route_norms(model: nn.Module, norm: Norm) -> dict[nn.Module, Forward]:
    """A new `forward` for each RMSNorm of `transformers`, which would take some twenty operations in the two passes."""

    def routed(module: Any, epsilon: float, offset: float) -> Forward:
        own = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            plain = len(args) == 1 and not kwargs and patches.are_plain(args[0])
            output = norm(args[0], module.weight, epsilon, offset) if plain else None
            return own(*args, **kwargs) if output is None else output

        return forward

    return {module: routed(module, *found) for module in _stock_modules(model) if (found := _as_rms_norm(module))}


class Functions:
    """Stand-ins for the functions that a model calls for RoPE and for attention."""

    def __init__(self, model: nn.Module) -> None:
        names = {type(each).__module__ for each in model.modules()}
        files = [sys.modules[name] for name in names if name.startswith(_MODELS)]
        # A Python module, the name of its own function, that function, and the stand-in.
        self._rope = [(file, _ROPE, own, _routed_rope(own)) for file in files if (own := _own_rope(vars(file)))]
        self._attention = [(functional, _ATTENTION, _OWN_ATTENTION, _attend)]

    def applied(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """A function that the user has replaced stays as it is."""
        routes = self._rope + self._attention if device.type == "cpu" else self._rope
        return patches.attributes({file: {name: new} for file, name, own, new in routes if vars(file)[name] is own})


def _is_stock(function: object) -> bool:
    """Whether `transformers` defines it. Its `__module__` could have been copied to a user's wrapper."""
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith(_MODELS))


def _stock_modules(module: nn.Module, inside: bool = False) -> Iterator[nn.Module]:
    """The modules that only the code of `transformers` calls, from a stack of blocks inwards.

    Other code may change a norm's input in place, which the engine's norm needs for its backward pass.
    """
    if not isinstance(module, nn.ModuleList):
        has_blocks = any(isinstance(child, nn.ModuleList) for child in module.children())
        inside = (inside or has_blocks) and _is_stock(inspect.unwrap(type(module).forward))
    if inside:
        yield module
    for child in module.children():
        yield from _stock_modules(child, inside)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _as_rms_norm(module: nn.Module) -> tuple[float, float] | None:
    """The module's epsilon and the offset of its weight. Names mislead, so the module is tried on a small input."""
    kind, weight = type(module), module._parameters.get("weight")
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if (
        not (_is_stock(kind.forward) and kind.__name__.endswith("Norm"))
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


def _own_rope(names: dict[str, Any]) -> Any:
    """A model file's RoPE if it turns the two halves of each head, and not neighbouring elements as some do."""
    function: Any = names.get(_ROPE)
    if not _is_stock(function):
        return None
    values = _random(4, 2, 3, 5, 8)
    heads, cosines, sines = values[:2], values[2, :, 0], values[3, :, 0]
    try:
        output = torch.stack(function(*heads, cosines, sines))
    except (RuntimeError, ValueError, IndexError, TypeError):
        return None
    expected = native.rotate(heads, cosines[:, None], sines[:, None])
    same = expected is not None and output.shape == expected.shape and torch.allclose(output, expected, atol=1e-5)
    return function if same else None


def _routed_rope(own: Forward) -> Forward:
    def rope(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and patches.are_plain(*args) and [each.ndim for each in args] == [4, 4, 3, 3]:
            tables = [each.unsqueeze(1) for each in args[2:]]
            results = tuple(native.rotate(each, *tables) for each in args[:2])
            if all(each is not None for each in results):
                return results
        return own(*args, **kwargs)

    return rope


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if torch.overrides.has_torch_function(arguments):
        # PyTorch's CausalBias, like other overrides, compares the function with the one in `functional`.
        with patches.replaced(functional, _ATTENTION, _OWN_ATTENTION):
            return _OWN_ATTENTION(*arguments, **options)
    plain = attn_mask is None and not dropout_p and is_causal is True and options.keys() <= {"scale", "enable_gqa"}
    if plain and patches.are_plain(query, key, value):
        output = native.causal_attention(query, key, value, options.get("scale"), bool(options.get("enable_gqa")))
        if output is not None:
            return output
    return _OWN_ATTENTION(*arguments, **options)
