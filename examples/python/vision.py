"""Teaches a vision transformer to tell horizontal stripes from vertical ones, with a scheduler and an evaluation.

sluice run examples/python/vision.py parallel.pipeline=2 [MODEL]
"""

import sys

import torch
import transformers

import sluice

STEPS = 12
torch.manual_seed(0)
name = sys.argv[1] if sys.argv[1:] else "google/vit-base-patch16-224"
model = transformers.AutoModelForImageClassification.from_pretrained(name, num_labels=2, ignore_mismatched_sizes=True)
size = model.train().config.image_size


def stripes(count: int) -> dict[str, torch.Tensor]:
    labels = torch.arange(count) % 2
    rows = torch.sin(torch.arange(size) * torch.pi / 2)[:, None].expand(count, 3, size, size)
    images = torch.where(labels.bool()[:, None, None, None], rows, rows.mT)
    return {"pixel_values": images + 0.3 * torch.randn_like(images), "labels": labels}


with sluice.Pipeline(
    model,
    sample=stripes(8),
    optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=3e-4),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
) as pipe:
    for _ in range(STEPS):
        pipe.forward_backward(stripes(8))
        result = pipe.step()
        if pipe.rank == 0:
            print(f"step {result.step} loss {result.loss:.3f}")
    held_out = stripes(16)
    output = pipe.predict(held_out)
    if pipe.rank == 0:
        print(f"accuracy {(output.logits.argmax(1) == held_out['labels']).float().mean():.2f}")
