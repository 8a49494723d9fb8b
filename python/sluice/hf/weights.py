"""Reads single tensors from safetensors files, under the names that a model gives them."""

import copy
import functools
import json
import pathlib
import re
from collections.abc import Callable
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from sluice.errors import InputError
from sluice.hf import modeling

_STEMS = ["model", "diffusion_pytorch_model"]


def find_files(weights: str) -> list[pathlib.Path]:
    """The files of a folder, of a hub name such as OWNER/NAME or OWNER/NAME@REVISION, or the one file."""
    path = pathlib.Path(weights).expanduser()
    if not path.exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", weights):
        import huggingface_hub

        name, _, revision = weights.partition("@")
        patterns = [
            stem + end for stem in _STEMS for end in (".safetensors", ".safetensors.index.json", "-*.safetensors")
        ]
        try:
            path = pathlib.Path(
                huggingface_hub.snapshot_download(name, revision=revision or None, allow_patterns=patterns)
            )
        except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
            raise InputError(f"{weights}: no such folder, and the Hugging Face Hub did not give it: {error}") from None
    if path.is_file():
        return [path]
    for stem in _STEMS:
        if (path / f"{stem}.safetensors").exists():
            return [path / f"{stem}.safetensors"]
        if (index := path / f"{stem}.safetensors.index.json").exists():
            return [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise InputError(
        f"{weights}: " + ("has no model.safetensors, nor an index of shards" if path.exists() else "No such folder")
    )


class Weights:
    """A file is mapped only while one of its tensors lives, so reading costs no more memory than that tensor."""

    def __init__(self, weights: str, model: nn.Module) -> None:
        self._files: dict[str, pathlib.Path] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        for file in find_files(weights):
            try:
                with safetensors.safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118
                        self._files[key] = file
                        self._dtypes[key] = opened.get_tensor(key).dtype
            except (OSError, safetensors.SafetensorError) as error:
                raise InputError(f"{file}: is not a whole safetensors file: {error}") from None
        # By the model's key: a stored tensor that it comes from, and how to read it.
        self._readers: dict[str, tuple[str, Callable[[], Tensor]]] = {}
        self._used: set[str] = set()
        prefix, base = next(((n, m) for n, m in model.named_modules() if modeling.is_pretrained(m)), ("", None))
        own = {modeling.base_key(key) for key in model.state_dict()}
        if base is not None and not (prefix and own & self._files.keys()):
            self._follow_transformers(base, prefix + "." if prefix else "")
        else:
            for key in own & self._files.keys():
                self._readers[key] = key, functools.partial(self._read_stored, key)
                self._used.add(key)

    def unused(self) -> list[str]:
        return sorted(self._files.keys() - self._used)

    def dtype_of(self, keys: list[str]) -> torch.dtype | None:
        """The stored dtype of the tensor that has these keys in the model, or None if the files lack it."""
        found = self._find(keys)
        return self._dtypes[found[0]] if found else None

    def read(self, keys: list[str]) -> Tensor | None:
        found = self._find(keys)
        return found[1]() if found else None

    def _find(self, keys: list[str]) -> tuple[str, Callable[[], Tensor]] | None:
        return next((self._readers[key] for key in map(modeling.base_key, keys) if key in self._readers), None)

    def _read_stored(self, key: str) -> Tensor:
        with safetensors.safe_open(self._files[key], "pt") as opened:
            tensor: Tensor = opened.get_tensor(key)
            return tensor

    def _follow_transformers(self, model: Any, prefix: str) -> None:
        """`transformers` renames, joins and splits stored tensors as it loads them, as it does for experts."""
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        rules = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        own = {modeling.base_key(key): tensor for key, tensor in model.state_dict().items()}
        groups: dict[str, list[tuple[str, str]]] = {}
        for stored in sorted(self._files, key=loading.dot_natural_key):
            key, pattern = loading.rename_source_key(stored, renamings, converters, model.base_model_prefix, own)
            if key not in own:
                key, pattern = loading.rename_source_key(stored, [], [], model.base_model_prefix, own)
            if key not in own:
                continue
            self._used.add(stored)
            if pattern is None:
                self._readers[prefix + key] = stored, functools.partial(self._read_stored, stored)
            else:
                groups.setdefault(key, []).append((stored, pattern))

        def convert(rule: Any, first: str, wanted: str) -> Tensor:
            rule = copy.deepcopy(rule)
            for stored, pattern in groups[first]:
                rule.add_tensor(first, stored, pattern, functools.partial(self._read_stored, stored))
            result = rule.convert(first, model=model, config=model.config)[wanted]
            tensor: Tensor = result[0] if isinstance(result, list) else result
            return tensor

        for first, parts in groups.items():
            rule = next(rule for rule in converters if parts[0][1] in rule.source_patterns)
            for key in {first.replace(rule.target_patterns[0], target) for target in rule.target_patterns}:
                self._readers[prefix + key] = parts[0][0], functools.partial(convert, rule, first, key)
