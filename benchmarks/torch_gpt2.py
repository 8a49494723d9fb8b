"""GPT-2 in plain PyTorch, with an untied head and no dropout, in the same layers as Sluice's.

It uses fused attention and ATen's own GELU, so it is at least as fast as the model in `transformers`.
"""

import dataclasses
import pathlib

import torch
from torch import nn
from torch.nn import functional

from benchmarks import tensor_file


@dataclasses.dataclass(frozen=True)
class Shape:
    blocks: int
    width: int
    heads: int
    vocabulary: int
    length: int

    @property
    def layers(self) -> int:
        return 2 * self.blocks + 2

    def multiply_adds(self) -> list[int]:
        """Per token of the forward pass, by layer."""
        block = [(4 * self.width + 2 * self.length) * self.width, 8 * self.width**2]
        return [0, *block * self.blocks, self.width * self.vocabulary]

    def hugging_face_config(self) -> dict[str, object]:
        sizes = {"n_layer": self.blocks, "n_embd": self.width, "n_head": self.heads, "vocab_size": self.vocabulary}
        dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
        return {"model_type": "gpt2", "n_positions": self.length, "tie_word_embeddings": False, **sizes, **dropout}


class Embedding(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.wte = nn.Embedding(shape.vocabulary, shape.width)
        self.wpe = nn.Embedding(shape.length, shape.width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.add(self.wte(tokens), self.wpe(torch.arange(tokens.size(1), device=tokens.device)))


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.ln_1 = nn.LayerNorm(shape.width)
        self.c_attn = nn.Linear(shape.width, 3 * shape.width)
        self.c_proj = nn.Linear(shape.width, shape.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.c_attn(self.ln_1(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return torch.add(x, self.c_proj(mixed.transpose(1, 2).flatten(2)))


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.ln_2 = nn.LayerNorm(shape.width)
        self.c_fc = nn.Linear(shape.width, 4 * shape.width)
        self.c_proj = nn.Linear(4 * shape.width, shape.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, self.c_proj(functional.gelu(self.c_fc(self.ln_2(x)), approximate="tanh")))


class Head(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.ln_f = nn.LayerNorm(shape.width)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(self.ln_f(x), self.lm_head.weight)


def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _layer(shape: Shape, index: int) -> nn.Module:
    return {0: Embedding, shape.layers - 1: Head}.get(index, Attention if index % 2 else Mlp)(shape)


def _as_in_file(index: int, layer: nn.Module, gradients: bool = False) -> dict[str, torch.Tensor]:
    """Views of a layer's parameters, or their gradients, with the names and layout of a Hugging Face file."""
    views = {}
    for name, parameter in layer.named_parameters():
        tensor = parameter.grad if gradients else parameter.detach()
        assert tensor is not None
        if isinstance(layer, Embedding | Head):
            views[name if name.startswith("lm_head") else f"transformer.{name}"] = tensor
        else:
            part = "" if name.startswith("ln_") else "mlp." if isinstance(layer, Mlp) else "attn."
            views[f"transformer.h.{(index - 1) // 2}.{part}{name}"] = tensor.t()
    return views


def random_weights(shape: Shape, generator: torch.Generator) -> dict[str, torch.Tensor]:
    views = {name: view for i in range(shape.layers) for name, view in _as_in_file(i, _layer(shape, i)).items()}
    noise = {name: 0.02 * torch.randn(view.shape, generator=generator) for name, view in views.items()}
    return {name: values + ("ln_" in name and name.endswith("weight")) for name, values in noise.items()}


def load_layers(shape: Shape, indices: range, path: pathlib.Path) -> nn.Sequential:
    weights = tensor_file.read(path)
    layers = nn.Sequential(*(_layer(shape, index) for index in indices))
    for index, layer in zip(indices, layers, strict=True):
        for name, view in _as_in_file(index, layer).items():
            view.copy_(weights[name])
    return layers


def gradients(model: nn.Sequential) -> dict[str, torch.Tensor]:
    """Of a whole model, as they would be in a file."""
    return {name: view for i, layer in enumerate(model) for name, view in _as_in_file(i, layer, gradients=True).items()}
