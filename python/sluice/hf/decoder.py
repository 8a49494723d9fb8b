"""Runs the passes of generation through a `transformers` model, whose attention then uses the engine's cache."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sluice.errors import InputError
from sluice.extension import native
from sluice.hf import modeling
from sluice.replay import patches

_IMPLEMENTATION = "sluice_paged"
_NO_LIMIT = 2**31 - 1


class Decoder:
    """`limits` is the GenerationLimits of nn/layer.h, or None with an `obstacle` for a model that cannot generate."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # None if there is no `transformers` model inside, which is an obstacle.
        self._inner = cast(Any, next(filter(modeling.is_pretrained, model.modules()), None))
        self.obstacle = _find_obstacle(self._inner)
        self.limits: tuple[int, int, int] | None = None
        # The attributes that turn a `peft` adapter off. There are none if it has trained copies of whole modules.
        self.without_adapters = {
            module: {"_disable_adapters": True}
            for module in model.modules()
            if modeling.is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
        }
        if any(hasattr(module, "original_module") for module in model.modules()):
            self.without_adapters = {}
        if self.obstacle is not None:
            return
        config = self._inner.config.get_text_config(decoder=True)
        inner = getattr(config, "intermediate_size", None)
        widest = (inner if isinstance(inner, int) else 4 * config.hidden_size) * (
            getattr(config, "num_experts_per_tok", None) or 1
        )
        positions = max(0, getattr(config, "max_position_embeddings", None) or 0) or _NO_LIMIT
        self.limits = config.vocab_size, positions, 16 * config.hidden_size + 4 * widest
        self._keeps_some = "logits_to_keep" in inspect.signature(self._inner.forward).parameters

    @contextlib.contextmanager
    def engaged(self, context: native.Context) -> Iterator[None]:
        """Makes the model's attention modules call `context`."""
        import transformers

        transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
        configs = {id(each.config): each.config for each in self._inner.modules() if hasattr(each, "config")}
        with contextlib.ExitStack() as stack:
            for config in (each for each in configs.values() if hasattr(each, "_attn_implementation_internal")):
                stack.enter_context(patches.replaced(config, "_attn_implementation_internal", _IMPLEMENTATION))
            stack.enter_context(patches.replaced(_Running, "context", context))
            yield

    def logits(self, tokens: Tensor, context: native.Context) -> Tensor:
        """Runs the model on one row of tokens. On a stage before the last, it ends by the replay's exception."""
        keep = {"logits_to_keep": context.decoded} if self._keeps_some else {}
        logits: Tensor = self._model(
            input_ids=tokens, position_ids=context.positions.long()[None], use_cache=False, **keep
        ).logits
        return logits[0, -context.decoded :]


class _Running:
    context: Any = None


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function of `transformers`. The operands are [1, heads, tokens, head size]."""
    if attention_mask is not None:
        raise InputError(
            f"{type(module).__name__} makes an attention mask of its own, so it cannot generate on a pipeline"
        )
    size, value_size = query.shape[-1], value.shape[-1]
    width = max(size, value_size)
    parts = [
        each if each.shape[-1] == width else functional.pad(each, (0, width - each.shape[-1]))
        for each in (query, key, value)
    ]
    qkv = torch.cat([each.to(value.dtype).transpose(1, 2) for each in parts], 2).flatten(2)
    window = options.get("sliding_window", _window_of(module))
    scale = size**-0.5 if scaling is None else scaling
    output = _Running.context.attend(
        qkv, width, query.shape[1] // key.shape[1], scale, window or 0, options.get("softcap") or 0
    )
    return output.unflatten(2, (-1, width))[..., :value_size], None


def _window_of(module: Any) -> int | None:
    """For a model that gives its window only to the mask."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    return None if kinds and kinds[module.layer_idx] != "sliding_attention" else getattr(config, "sliding_window", None)


def _find_obstacle(model: Any) -> str | None:
    """All that passes between a sequence's tokens must go through attention, and follow from `position_ids`."""
    if model is None or not model.can_generate() or model.config.is_encoder_decoder:
        return "it is not a causal language model of transformers"
    config = model.config.get_text_config(decoder=True)
    if not model._supports_attention_backend or "position_ids" not in inspect.signature(model.forward).parameters:
        return "its class does not take another implementation of attention"
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if model._is_stateful or kinds or any(isinstance(each, nn.Conv1d) for each in model.get_decoder().modules()):
        return "it has layers that keep a state other than keys and values"
    if any(hasattr(each, "sinks") or hasattr(each, "prepare_dynamic_mask") for each in model.modules()):
        return "its attention has sinks or a learnt mask"
    if any(hasattr(each, "create_position_ids_from_input_ids") for each in model.modules()):
        return "its positions do not count from zero"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "its LongRoPE would depend on the other sequences in a pass"
    return None
