"""Any causal language model of `transformers`, as a model family for jobs with a config file."""

import copy
import functools
import json
import pathlib
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from sluice.errors import InputError
from sluice.extension import native
from sluice.hf import modeling
from sluice.replay.layers import Declaration
from sluice.replay.program import Program
from sluice.values import RANDOM, Values

_DRY_RUN_TOKENS = 16
_NO_LIMIT = 2**31 - 1


class CausalModel:
    """The other side of python/native/family.cc. `lora` is always the text of an adapter_config.json, or None.

    Parameters have the names that a built-in model's would, so that adapters, checkpoints and exports work alike.
    """

    def __init__(self, folder: str, name: str, dropout: float | None, precision: str, trust_remote_code: bool) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self._folder, self._trusted = pathlib.Path(folder), trust_remote_code
        self._precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
        self._config = self._read_config(name)
        stored = copy.deepcopy(self._config)
        if dropout is not None:
            _set_dropout(self._config, dropout)
        self._values: dict[str | None, Values] = {}
        model = self._described(None).model
        text = self._config.get_text_config(decoder=True)
        self.vocabulary_size = text.vocab_size
        self.max_sequence_length = max(0, getattr(text, "max_position_embeddings", None) or 0) or _NO_LIMIT
        self.architecture = type(model).__name__
        self.base_prefix = f"{model.base_model_prefix}."
        self.transposed = any(map(modeling.is_conv1d, model.modules()))
        balances = getattr(text, "output_router_logits", False)
        self.router_loss = float(getattr(text, "router_aux_loss_coef", 0)) if balances else None
        self.files = {file.name: file.read_bytes() for file in self._folder.glob("*.py") if trust_remote_code}
        if type(model.config) is not type(stored):
            # The class is only the language model of a larger one.
            part = stored.get_text_config(decoder=True)
            part.architectures = [self.architecture]
            self.files["config.json"] = part.to_json_string().encode()

    def declare(self, lora: str | None) -> list[Declaration]:
        values = self._described(lora)
        model: Any = values.model
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        table = next((entry for entry in values.state.within(embedding) if not entry.is_buffer), None)
        entries = sorted(values.state.entries.values(), key=lambda entry: entry is not table)
        entries += [table] if table and head is not None and table in values.state.within(head) else []
        return [
            Declaration.of(entry, entry.absent.requires_grad, entry.is_buffer, self._precision)
            for entry in entries
            if entry.persistent
        ]

    def program(self, sequence_length: int, lora: str | None) -> Program:
        values = self._build(lora)
        tokens = torch.arange(min(sequence_length, _DRY_RUN_TOKENS)).remainder(self.vocabulary_size)[None]
        task = _NextTokenTask(values.model, self.router_loss is not None)
        program = Program(values, task, tokens, torch.device("cpu"), self._precision)
        program.engage_for_good()
        return program

    def check_weights(self) -> tuple[dict[str, Tensor], list[str]]:
        values = self._stored
        assert values.files is not None
        if missing := values.missing():
            raise InputError(f"{self._folder}: lacks {missing[0]}, which config.json calls for")
        dtypes = {name: values.files.dtype_of(entry.keys) for name, entry in values.state.entries.items()}
        ignored = getattr(values.model, "_keys_to_ignore_on_load_unexpected", None) or []
        unused = [
            key for key in values.files.unused() if not any(re.search(each, key) for each in [*ignored, "inv_freq$"])
        ]
        return {name: torch.empty(0, dtype=dtype) for name, dtype in dtypes.items() if dtype is not None}, unused

    def read_weight(self, name: str) -> Tensor:
        state = self._stored.state
        return self._stored.value(state.entries.get(name) or state.by_key[name], 0)

    @functools.cached_property
    def _stored(self) -> Values:
        return Values(self._skeleton(), str(self._folder))

    def _read_config(self, name: str) -> Any:
        file = self._folder / "config.json"
        described = json.loads(file.read_bytes())
        kind = described.get("model_type")
        if "auto_map" in described and not self._trusted and kind not in transformers.CONFIG_MAPPING:
            raise InputError(
                "this model needs Python code from its folder; to let that run, set model.trust_remote_code"
            )
        if self._trusted and not pathlib.Path(name).is_absolute():
            import huggingface_hub

            huggingface_hub.snapshot_download(name.partition("@")[0], revision=self._folder.name, allow_patterns="*.py")
        if not (self._trusted and "auto_map" in described):
            if kind not in transformers.CONFIG_MAPPING:
                raise InputError(
                    f"the model_type {json.dumps(kind)} is unknown to transformers {transformers.__version__}"
                )
            if transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise InputError(f'the model_type "{kind}" is no causal language model; train it with sluice.Pipeline')
        config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=self._trusted)
        if getattr(config, "is_decoder", True) is False and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            raise InputError(
                f'the model_type "{kind}" is an encoder, which would see the next token; train it with sluice.Pipeline'
            )
        if getattr(config, "is_encoder_decoder", False):
            raise InputError(f'the model_type "{kind}" is an encoder-decoder; train it with sluice.Pipeline')
        return config

    def _skeleton(self) -> Any:
        dtype = torch.bfloat16 if self._precision == torch.bfloat16 else torch.float32
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                copy.deepcopy(self._config), dtype=dtype, trust_remote_code=self._trusted
            )
        for key, tensor in model.state_dict(keep_vars=True).items():
            if any(re.search(each, key) for each in getattr(model, "_keep_in_fp32_modules_strict", None) or []):
                tensor.data = tensor.data.float()
        return model.train()

    def _described(self, lora: str | None) -> Values:
        """A model that is never run, and so can be shared."""
        if lora not in self._values:
            self._values[lora] = self._build(lora)
        return self._values[lora]

    def _build(self, lora: str | None) -> Values:
        model = self._skeleton()
        if lora is not None:
            _add_adapter(model, json.loads(lora))
        values = Values(model, RANDOM, _built_in_name)
        if "_stored" in vars(self):
            # The dry run needs the buffers' real values.
            values.files = self._stored.files
        return values


class _NextTokenTask:
    """The feed is the tokens, and the last layer returns each target's log-probability, as a built-in model's does."""

    def __init__(self, model: nn.Module, balances: bool) -> None:
        self._model, self._balances = model, balances

    def run(self, feed: Any, place: Callable[[Tensor], Tensor], scored: bool) -> Any:
        return self._model(input_ids=place(feed))

    def score(self, output: Any, context: native.Context | None) -> Tensor:
        logits: Tensor = output.logits
        if context is None:
            return logits
        if context.target is None:
            raise InputError("a language model needs a target for each token")
        target = context.target[0] if isinstance(context.target, tuple) else context.target
        if self._balances:
            context.add_loss("router_loss", output.aux_loss.float() * (target != -100).sum())
        return -functional.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), reduction="none").view_as(
            target
        )


def _built_in_name(key: str) -> str:
    key = re.sub(r"\.(lora_(embedding_)?[AB]|modules_to_save)\.default\b", r".\1", key)
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", key)


def _set_dropout(config: Any, rate: float) -> None:
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _set_dropout(value, rate)
        elif re.search("dropout|pdrop", key) and type(value) in (int, float):
            setattr(config, key, rate)


def _add_adapter(model: Any, settings: dict[str, Any]) -> None:
    try:
        import peft
    except ImportError:
        raise InputError("LoRA on a model that trains through transformers needs peft: pip install peft") from None
    blocks = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    linears = [
        name
        for name, module in model.named_modules()
        if name.startswith(blocks) and (isinstance(module, nn.Linear) or modeling.is_conv1d(module))
    ]
    if hasattr(model.config, "conv_kernel") or hasattr(model.config, "mamba_d_conv"):
        # A Mamba block reads these weights without calling their modules, so an adapter would do nothing.
        linears = [name for name in linears if not name.endswith((".out_proj", ".dt_proj"))]
    config = peft.LoraConfig(
        r=settings["r"],
        lora_alpha=settings["lora_alpha"],
        lora_dropout=settings["lora_dropout"],
        target_modules=settings["target_modules"] or linears,
        modules_to_save=settings["modules_to_save"],
        fan_in_fan_out=settings["fan_in_fan_out"],
    )
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model)
