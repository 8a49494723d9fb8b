"""A Llama-family workload as `transformers` and `peft` have it, whole or cut into the same layers as Sluice's."""

import itertools
import pathlib
from typing import Any

import peft
import torch
import transformers
from torch import nn

from benchmarks import workloads


def load_model(workload: workloads.Workload, folder: pathlib.Path, device: str = "cpu") -> Any:
    """In bf16, frozen weights are held in that, and trained ones in fp32 for use under autocast."""
    dtype = torch.bfloat16 if workload.precision == "bf16" and workload.lora_rank else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype, use_cache=False)
    if (folder / "adapter").exists():
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True).get_base_model()
    elif workload.lora_rank:
        config = peft.LoraConfig(r=workload.lora_rank, lora_alpha=2 * workload.lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config).get_base_model()
    return model.to(device).train()


class Attention(nn.Module):
    def __init__(self, block: Any, angles: tuple[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self.norm, self.attention, self.angles = block.input_layernorm, block.self_attn, angles

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, self.attention(self.norm(x), position_embeddings=self.angles, attention_mask=None)[0])


class Mlp(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm, self.mlp = block.post_attention_layernorm, block.mlp

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, self.mlp(self.norm(x)))


def load_layers(workload: workloads.Workload, folder: pathlib.Path) -> list[nn.Module]:
    model = load_model(workload, folder)
    decoder = model.model
    angles = decoder.rotary_emb(decoder.norm.weight, torch.arange(workload.shape.length)[None])
    blocks = itertools.chain.from_iterable((Attention(block, angles), Mlp(block)) for block in decoder.layers)
    return [decoder.embed_tokens, *blocks, nn.Sequential(decoder.norm, model.lm_head)]
