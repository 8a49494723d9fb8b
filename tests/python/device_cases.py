"""One of two ranks that check sluice.Pipeline on a device. It needs only PyTorch.

Usage: device_cases.py DEVICE FOLDER
"""

import collections
import copy
import pathlib
import sys
import types

import torch
from torch import nn

import sluice
from sluice.replay import fused

DEVICE, FOLDER = sys.argv[1], pathlib.Path(sys.argv[2])
WIDTH, VOCABULARY = 32, 50


# This file's norm and RoPE stand for those of `transformers`, and count the calls that the engine leaves to them.
fused._MODELS = __name__
own_calls = collections.Counter()


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-5

    def forward(self, x):
        own_calls["norm"] += 1
        return self.weight * (x.float() / (x.float().square().mean(-1, keepdim=True) + self.eps).sqrt()).to(x.dtype)


def apply_rotary_pos_emb(queries, keys, cosines, sines):
    own_calls["rope"] += 1
    turned = [torch.cat([-each.chunk(2, -1)[1], each.chunk(2, -1)[0]], -1) for each in (queries, keys)]
    return [a * cosines[:, None] + b * sines[:, None] for a, b in zip((queries, keys), turned, strict=True)]


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first_norm, self.norm, self.dropout = RMSNorm(), nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.mix, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x, mask, angles):
        queries, keys = apply_rotary_pos_emb(self.mix(self.first_norm(x))[:, None], x[:, None], *angles)
        x = x + (queries[:, 0] @ keys[:, 0].mT + mask).softmax(-1).to(x.dtype) @ x
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(8, WIDTH) / 10)
        self.embedding.weight.data /= 10
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", torch.full((8, 8), -1e4).triu(1), persistent=False)
        self.register_buffer("angles", torch.rand(2, 1, 8, WIDTH), persistent=False)

    def forward(self, tokens, labels):
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.mask, self.angles)
        return {"loss": nn.functional.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten())}


def batch(seed):
    rows = torch.randint(VOCABULARY, (7, 9), generator=torch.Generator().manual_seed(seed))
    return {"tokens": rows[:, :-1], "labels": rows[:, 1:]}


def open_pipeline(model, **options):
    return sluice.Pipeline(model, batch(0), device=DEVICE, settings={"train.deterministic": True}, **options)


def check_gradients(**options):
    model = Model()
    alone = copy.deepcopy(model)
    alone(**batch(0))["loss"].backward()
    with open_pipeline(model, **options) as pipe:
        assert pipe.device.type == DEVICE
        assert pipe.verify(batch(0))
        own_calls.clear()
        pipe.forward_backward(batch(0))
        assert not own_calls
        for name, parameter in alone.named_parameters():
            gradient = pipe.gradient(name)
            if pipe.rank == 0:
                torch.testing.assert_close(gradient, parameter.grad, rtol=1e-3, atol=1e-5)


def bf16_weights(checkpoint, loads=False, **options):
    with open_pipeline(Model(dropout=0.1).bfloat16(), **options) as pipe:
        if "offload" in options and DEVICE != "cpu":
            assert "offload" in str(pipe.plan), pipe.plan
        if loads:
            pipe.load(checkpoint)
        own_calls.clear()
        while pipe.steps < 3:
            pipe.forward_backward(batch(pipe.steps))
            assert not own_calls["norm"]
            assert not pipe.step().skipped
            if pipe.steps == 2:
                pipe.save(checkpoint)
        return pipe.state_dict()


def check_bits(name, optimizer, **offload):
    first = bf16_weights(FOLDER / name, optimizer=optimizer, schedule="1f1b")
    for options in ({"schedule": "zbv", "recompute": True}, {"schedule": "gpipe", **offload}, {"loads": True}):
        torch.testing.assert_close(bf16_weights(FOLDER / name, optimizer=optimizer, **options), first, rtol=0, atol=0)


if DEVICE == "fake":
    calls = {"get_amp_supported_dtype": lambda: [torch.bfloat16], "_is_in_bad_fork": lambda: False}
    # The models are made on the CPU, and the engine seeds the device's generator.
    torch._register_device_module("fake", types.SimpleNamespace(**calls, manual_seed_all=lambda seed: None))
check_gradients()
check_gradients(data=2, shard=True, optimizer=torch.optim.SGD)
check_bits("own", sluice.AdamW(1e-2), offload=True, offload_optimizer=True)
check_bits("torch", lambda parameters: torch.optim.AdamW(parameters, 1e-2, foreach=False), offload=True)
