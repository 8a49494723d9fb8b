"""The benchmark's workloads, and the files that both engines train from."""

import dataclasses
import json
import pathlib

import torch

from benchmarks import tensor_file, torch_gpt2

LEARNING_RATE = 3e-4
WEIGHT_DECAY = 0.1


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: torch_gpt2.Shape
    microbatches: int
    sequences: int  # per microbatch
    warm_up_steps: int
    timed_steps: int

    @property
    def batch_size(self) -> int:
        return self.microbatches * self.sequences

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.shape.length

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.timed_steps

    @property
    def brief_steps(self) -> int:
        return self.warm_up_steps + self.timed_steps // 2


WORKLOADS = {
    "tiny": Workload(torch_gpt2.Shape(4, 64, 4, 256, 32), 32, 1, warm_up_steps=5, timed_steps=100),
    "small": Workload(torch_gpt2.Shape(8, 256, 4, 256, 128), 8, 2, warm_up_steps=2, timed_steps=8),
    "gpt2": Workload(torch_gpt2.Shape(12, 768, 12, 50257, 256), 8, 1, warm_up_steps=1, timed_steps=2),
}


def write_job(workload: Workload, folder: pathlib.Path) -> pathlib.Path:
    """Writes random weights, tokens and a Sluice config, and returns the config's path."""
    generator = torch.Generator().manual_seed(0)
    shape = workload.shape
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(shape.hugging_face_config()))
    tensor_file.write(torch_gpt2.random_weights(shape, generator), folder / "model/model.safetensors")
    # Zipf's law gives the model something to learn, so that agreeing losses say something about the gradients.
    odds = 1 / torch.arange(1, shape.vocabulary + 1)
    tokens = torch.multinomial(
        odds, workload.steps * workload.tokens_per_step + 1, replacement=True, generator=generator
    )
    (folder / "tokens.bin").write_bytes(bytes(tokens.to(torch.uint16).view(torch.uint8).tolist()))
    job = {
        "model": {"path": "model"},
        "data": {"path": "tokens.bin", "format": "uint16", "sequence_length": shape.length, "shuffle": False},
        "schedule": {"microbatches": workload.microbatches},
        "train": {"steps": workload.steps, "batch_size": workload.batch_size, "threads": 1},
        "optimizer": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY, "clip_norm": 0},
        "output": "out",
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def read_batches(workload: Workload, folder: pathlib.Path) -> torch.Tensor:
    """Returns [steps, sequences, length + 1], in Sluice's unshuffled order."""
    tokens = torch.frombuffer(bytearray((folder / "tokens.bin").read_bytes()), dtype=torch.uint16).long()
    rows = tokens.unfold(0, workload.shape.length + 1, workload.shape.length)
    return torch.unflatten(rows, 0, (-1, workload.batch_size))


def make_optimizer(parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LEARNING_RATE, fused=True)
