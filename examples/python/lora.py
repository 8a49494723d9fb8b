"""Fine-tunes a Hugging Face chat model with LoRA. Each rank loads only its own layers.

sluice run examples/python/lora.py parallel.pipeline=2 [MODEL]
"""

import json
import pathlib
import sys
from typing import Any

import peft
import torch
import transformers

import sluice

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
lines = (pathlib.Path(__file__).parents[1] / "chat.jsonl").read_text().splitlines()
chats = [json.loads(line)["messages"] for line in lines]


def collate(some: list[Any]) -> dict[str, torch.Tensor]:
    batch = dict(tokenizer.apply_chat_template(some, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


config = transformers.AutoConfig.from_pretrained(name)
auto: Any = transformers.AutoModelForCausalLM
with torch.device("meta"):
    base = auto.from_config(config, dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))

batches = [collate(chats[start : start + 8]) for start in range(0, len(chats), 8)]
with sluice.Pipeline(model, sample=batches[0], weights=name, optimizer=sluice.AdamW(lr=2e-3)) as pipe:
    for batch in batches * 2:
        pipe.forward_backward(batch)
        result = pipe.step()
        if pipe.rank == 0:
            print(f"step {result.step} loss {result.loss:.3f}")
    pipe.export("runs/adapter")
