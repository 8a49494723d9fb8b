"""The benchmark's workloads, and the files that both engines train from."""

import dataclasses
import json
import pathlib
import pickle
import struct

import torch

from benchmarks import llama_shape, tensor_file, torch_gpt2

LEARNING_RATE = 3e-4
WEIGHT_DECAY = 0.1


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: torch_gpt2.Shape | llama_shape.LlamaShape
    microbatches: int
    sequences: int  # per microbatch
    # At least two, since a peer's allocator still takes new pages in the second step.
    warm_up_steps: int
    timed_steps: int
    lora_rank: int = 0
    precision: str = "fp32"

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

    @property
    def has_experts(self) -> bool:
        return isinstance(self.shape, llama_shape.LlamaShape) and self.shape.experts > 0

    @property
    def flops_per_token(self) -> int:
        if isinstance(self.shape, llama_shape.LlamaShape):
            return self.shape.flops(self.lora_rank)
        return 6 * sum(self.shape.multiply_adds())

    def save(self, folder: pathlib.Path) -> None:
        """For a peer's process."""
        (folder / "workload.pickle").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder: pathlib.Path) -> "Workload":
        workload: Workload = pickle.loads((folder / "workload.pickle").read_bytes())
        return workload


WORKLOADS = {
    "tiny": Workload(torch_gpt2.Shape(4, 64, 4, 256, 32), 32, 1, warm_up_steps=5, timed_steps=100),
    "small": Workload(torch_gpt2.Shape(8, 256, 4, 256, 128), 8, 2, warm_up_steps=2, timed_steps=8),
    "gpt2": Workload(torch_gpt2.Shape(12, 768, 12, 50257, 256), 8, 1, warm_up_steps=2, timed_steps=3),
    "llama": Workload(llama_shape.LlamaShape("llama", 8, 256, 704, 4, 4, 2048, length=128), 8, 2, 2, 8),
    "experts": Workload(
        llama_shape.LlamaShape("mixtral", 8, 256, 128, 4, 4, 2048, length=256, experts=32, top_k=4), 8, 2, 2, 6
    ),
} | {
    f"smollm2{lora}{suffix}": Workload(llama_shape.SMOLLM2_135M, 8, 1, 2, 3, lora_rank=rank, precision=precision)
    for suffix, precision in {"": "fp32", "-bf16": "bf16"}.items()
    for lora, rank in {"": 0, "-lora": 8}.items()
}
# The header of llm.c's files of 32-bit tokens, without the count.
TOKENS_MAGIC = (20240801, 7)
HEADER_BYTES = 1024


def write_job(workload: Workload, folder: pathlib.Path) -> pathlib.Path:
    """Writes random weights, tokens and a Sluice config, and returns the config's path."""
    generator = torch.Generator().manual_seed(0)
    shape = workload.shape
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(shape.hugging_face_config()))
    workload.save(folder)
    weights = (
        torch_gpt2.random_weights(shape, generator)
        if isinstance(shape, torch_gpt2.Shape)
        else shape.random_weights(generator)
    )
    tensor_file.write(weights, folder / "model/model.safetensors")
    # Zipf's law gives the model something to learn, so that agreeing losses say something about the gradients.
    odds = 1 / torch.arange(1, shape.vocabulary + 1)
    tokens = torch.multinomial(
        odds, workload.steps * workload.tokens_per_step + 1, replacement=True, generator=generator
    )
    header = struct.pack("<3i", *TOKENS_MAGIC, len(tokens)).ljust(HEADER_BYTES, b"\0")
    (folder / "tokens.bin").write_bytes(header + struct.pack(f"<{len(tokens)}I", *tokens.tolist()))
    job = {
        "model": {"path": "model"},
        "data": {"path": "tokens.bin", "sequence_length": shape.length, "shuffle": False},
        "schedule": {"microbatches": workload.microbatches},
        "train": {
            "steps": workload.steps,
            "batch_size": workload.batch_size,
            "threads": 1,
            "precision": workload.precision,
        },
        "optimizer": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY, "clip_norm": 0},
        "output": "out",
    } | ({"lora": {"rank": workload.lora_rank}} if workload.lora_rank else {})
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def read_batches(workload: Workload, folder: pathlib.Path) -> torch.Tensor:
    """Returns [steps, sequences, length + 1], in Sluice's unshuffled order."""
    tokens = torch.frombuffer(bytearray((folder / "tokens.bin").read_bytes()[HEADER_BYTES:]), dtype=torch.int32).long()
    rows = tokens.unfold(0, workload.shape.length + 1, workload.shape.length)
    return torch.unflatten(rows, 0, (-1, workload.batch_size))


def make_optimizer(parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LEARNING_RATE, fused=True)
