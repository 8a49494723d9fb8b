"""Recognises the linear layers that can use the engine's matmul, which can put off its weight gradient."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sluice.hf import modeling
from sluice.replay.patches import Forward, are_plain

# From the input, the weight, the bias and whether the weight is [in, out], to the output, or None to decline.
Matmul = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor | None]


def route_linears(model: nn.Module, matmul: Matmul) -> dict[nn.Module, Forward]:
    """A new `forward` for each linear layer that has the usual one."""

    def routed(module: Any, transposed: bool) -> Forward:
        own = module.forward

        def forward(input: Tensor) -> Any:
            output = matmul(input, module.weight, module.bias, transposed) if are_plain(input) else None
            return own(input) if output is None else output

        return forward

    return {
        module: routed(module, modeling.is_conv1d(module))
        for module in model.modules()
        if (type(module).forward is nn.Linear.forward or modeling.is_conv1d(module))
        and "forward" not in vars(module)
        and {"weight", "bias"} & module._parameters.keys()
        and not hasattr(module, "parametrizations")
    }
