"""Says which files make a folder that a model's own `from_pretrained` loads."""

import copy
import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sluice.errors import InputError
from sluice.hf import modeling


@dataclasses.dataclass
class Layout:
    weights_file: str
    # By the key in that file. They are the model's own tensor objects, which may be on the meta device.
    tensors: dict[str, Tensor]
    write_others: Callable[[pathlib.Path], object] = lambda _: None


def layout_of(model: Any) -> Layout:
    tensors = model.state_dict(keep_vars=True)
    if modeling.is_instance(model, "peft", "PeftModel"):
        return _adapter(model, tensors)
    if modeling.is_pretrained(model):
        copies = modeling.tied_copies(model)
        kept = {key: tensor for key, tensor in tensors.items() if key not in copies}
        # A key that is listed as tied may have been given a tensor of its own since.
        held = {id(tensor) for tensor in kept.values()}
        kept |= {key: tensor for key, tensor in tensors.items() if id(tensor) not in held}
        return Layout("model.safetensors", kept, lambda folder: _write_configs(model, folder))
    if modeling.is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        return Layout("diffusion_pytorch_model.safetensors", tensors, model.save_config)
    return Layout("model.safetensors", tensors)


def _write_configs(model: Any, folder: pathlib.Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Unlike its save_pretrained(), this does not refuse the settings that some published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _adapter(model: Any, tensors: dict[str, Tensor]) -> Layout:
    import peft

    config = copy.deepcopy(model.active_peft_config)
    if config.is_prompt_learning:
        raise InputError(f"export() cannot write a {config.peft_type.value} adapter; use state_dict()")
    base: nn.Module = model.get_base_model()
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path")
    config.inference_mode = True
    own = peft.get_peft_model_state_dict(model, tensors, model.active_adapter, save_embedding_layers=False)  # type: ignore[no-untyped-call]
    return Layout("adapter_model.safetensors", own, config.save_pretrained)
