"""Teaches T5, an encoder-decoder with tied embeddings, to reverse a few words. It resumes on any number of ranks.

sluice run examples/python/t5.py parallel.pipeline=2 [MODEL]
"""

import os
import random
import sys
from typing import Any

import torch
import transformers

import sluice

WORDS = ["gate", "lock", "river", "boat", "water", "canal"]
name = sys.argv[1] if sys.argv[1:] else "google-t5/t5-small"
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).train()


def batch_for(step: int) -> dict[str, torch.Tensor]:
    phrases = [random.Random(8 * step + row).sample(WORDS, 3) for row in range(8)]
    sources, targets = [" ".join(each) for each in phrases], [" ".join(each[::-1]) for each in phrases]
    batch = dict(tokenizer(sources, text_target=targets, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["labels"].masked_fill(batch["labels"] == tokenizer.pad_token_id, -100)}


with sluice.Pipeline(model, batch_for(0), optimizer=lambda parameters: torch.optim.Adafactor(parameters)) as pipe:
    if pipe.rank == 0:
        print(pipe.plan)
    if os.path.exists("runs/t5-checkpoint"):
        pipe.load("runs/t5-checkpoint")
    for step in range(pipe.steps, pipe.steps + 20):
        pipe.forward_backward(batch_for(step))
        result = pipe.step()
        if pipe.rank == 0:
            print(f"step {result.step} loss {result.loss:.3f}")
    pipe.save("runs/t5-checkpoint")
    pipe.export("runs/t5")
