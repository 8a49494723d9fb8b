"""Drives a served job with tensors: a policy gradient that makes the tiny GPT prefer one answer to another.

sluice run --serve examples/tiny_gpt.yaml output=runs/served &
python examples/python/driver.py runs/served
"""

import sys

import torch

import sluice

tokens = torch.tensor([list(b"Open the gate? Aye"), list(b"Open the gate? Nay")])
inputs, targets = tokens[:, :-1], tokens[:, 1:]
advantages = torch.zeros(targets.shape)
advantages[:, -3:] = torch.tensor([[1.0], [-0.2]])

driver = sluice.Driver(sys.argv[1])
driver.init_optimizer(sluice.AdamW(lr=1e-3))
for _ in range(10):
    driver.forward_backward(inputs, targets, advantages, reduction="sum")
    driver.step()
aye, nay = driver.forward(inputs, targets).output[:, -3:].sum(1)
print(f"Aye {aye:.2f}\nNay {nay:.2f}")
driver.finish()
