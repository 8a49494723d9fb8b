"""GRPO on a served job: teaches a small chat model to answer a sum correctly and at once.

sluice run --serve examples/grpo.yaml &
python examples/python/grpo.py runs/grpo
"""

import argparse
import itertools
import random
import re
from typing import Any

import torch
import transformers

import sluice

PROMPTS, GROUP, MAX_TOKENS, KL = 4, 8, 14, 0.02

parser = argparse.ArgumentParser()
parser.add_argument("job", help="the job's output folder")
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
dice = random.Random(arguments.seed)
problems = list(itertools.product(range(2, 16), repeat=2))
dice.shuffle(problems)
held_out, training = problems[:48], problems[48:]
driver = sluice.Driver(arguments.job)


def reward(problem: tuple[int, ...], completion: sluice.Completion) -> float:
    """Half for the right sum as the answer's last number, and the other half if the answer then ends."""
    numbers = re.findall(r"\d+", str(tokenizer.decode(completion.tokens)))
    return 0.5 + 0.5 * completion.stopped if numbers and int(numbers[-1]) == sum(problem) else 0.0


def attempt(some: list[tuple[int, ...]], samples: int) -> tuple[list[sluice.Completion], torch.Tensor]:
    """Returns the completions, and their rewards with a row for each problem."""
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in some]
    prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    completions = driver.generate(
        prompts, samples=samples, max_tokens=MAX_TOKENS, stop_tokens=tokenizer.eos_token_id, seed=dice.getrandbits(32)
    )
    rewards = [reward(some[index // samples], each) for index, each in enumerate(completions)]
    return completions, torch.tensor(rewards).view(-1, samples)


for step in range(arguments.steps + 1):
    if step % 5 == 0 or step == arguments.steps:
        print(f"step {step}: held-out reward {attempt(held_out, 2)[1].mean():.2f}", flush=True)
    if step == arguments.steps:
        break
    completions, rewards = attempt(dice.sample(training, PROMPTS), GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    inputs, targets, sampled = sluice.as_batch(completions)
    reference = driver.forward(inputs, targets, adapters=False).output
    driver.forward_backward(
        inputs,
        targets,
        advantages=advantages.flatten(),
        old_log_probabilities=sampled,
        reference_log_probabilities=reference,
        kl=KL,
    )
    driver.step({"reward": rewards.mean().item()})
driver.finish()
