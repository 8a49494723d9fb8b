"""The conventions of `transformers` and `peft` models that cutting them depends on."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from sluice import trees


def is_instance(value: object, module: str, name: str) -> bool:
    """Like isinstance(), for a class of a library that may not have been imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_pretrained(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def captured_outputs() -> list[Any]:
    """The lists to which `transformers`' hooks are appending hidden states, attention weights or router logits."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    lists: list[Any] = []
    for value in ((collector and collector.get()) or {}).values():
        trees.scan(value, [], lists)
    return lists


def configs_with_caches(model: nn.Module) -> list[Any]:
    configs = {id(each.config): each.config for each in model.modules() if is_pretrained(each)}
    return [config for config in configs.values() if getattr(config, "use_cache", False)]


@contextlib.contextmanager
def without_caches(configs: list[Any]) -> Iterator[None]:
    """A key-value cache is of no use in training, and would keep activations alive."""
    for config in configs:
        config.use_cache = False
    try:
        yield
    finally:
        for config in configs:
            config.use_cache = True


def tied_copies(model: nn.Module) -> set[str]:
    """The keys that `from_pretrained` fills from another key, such as a tied head's."""
    return {
        f"{prefix}.{key}" if prefix else key
        for prefix, module in model.named_modules()
        if is_pretrained(module)
        for key in getattr(module, "all_tied_weights_keys", None) or ()
    }


def base_key(key: str) -> str:
    """The key that a parameter had before `peft` wrapped its module."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", key)
