"""The shapes of published Llama-family models, with random weights. It needs nothing but PyTorch."""

import dataclasses
import math

import torch


@dataclasses.dataclass(frozen=True)
class LlamaShape:
    model_type: str
    blocks: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    vocabulary: int
    length: int
    tied: bool = False
    # For Mixtral. `intermediate_size` is then that of each expert.
    experts: int = 0
    top_k: int = 0

    @property
    def layers(self) -> int:
        return 2 * self.blocks + 2

    def projections(self) -> dict[str, tuple[int, int]]:
        """[out, in], by the name within a block."""
        hidden, inner = self.hidden_size, self.intermediate_size
        keys = hidden // self.heads * self.kv_heads
        attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
        shapes = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        mlp = [(inner, hidden), (inner, hidden), (hidden, inner)]
        if not self.experts:
            return shapes | dict(zip(["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], mlp, strict=True))
        shapes["block_sparse_moe.gate"] = (self.experts, hidden)
        for expert in range(self.experts):
            shapes |= zip((f"block_sparse_moe.experts.{expert}.w{i}" for i in (1, 3, 2)), mlp, strict=True)
        return shapes

    def multiply_adds(self) -> list[int]:
        """Per token of the forward pass, by layer. Attention counts only the keys that a query sees."""
        sizes = [math.prod(shape) for shape in self.projections().values()]
        block = [
            sum(sizes[:4]) + (self.length + 1) * self.hidden_size,
            sum(sizes[4 : 5 + 3 * self.top_k if self.experts else None]),
        ]
        return [0, *block * self.blocks, self.hidden_size * self.vocabulary]

    def flops(self, lora_rank: int) -> int:
        """Per token, forward and backward, as Sluice's `mfu` counts them."""
        if lora_rank == 0:
            return 6 * sum(self.multiply_adds())
        adapters = lora_rank * sum(map(sum, self.projections().values()))
        attention = (self.length + 1) * self.hidden_size
        return 4 * sum(self.multiply_adds()) + self.blocks * (2 * attention + 6 * adapters)

    def hugging_face_config(self) -> dict[str, object]:
        # `transformers` has no balancing loss unless it is asked for one.
        experts = {"num_local_experts": self.experts, "num_experts_per_tok": self.top_k, "router_aux_loss_coef": 0.0}
        return {
            "model_type": self.model_type,
            "num_hidden_layers": self.blocks,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.length,
            "tie_word_embeddings": self.tied,
        } | (experts if self.experts else {})

    def random_weights(self, generator: torch.Generator) -> dict[str, torch.Tensor]:
        """In bf16, as such models are published. They are overlapping views, so that even 8B of them take little."""
        table = (self.vocabulary, self.hidden_size)
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": table}
        shapes |= {} if self.tied else {"lm_head.weight": table}
        norms = ["model.norm.weight"]
        for prefix in (f"model.layers.{block}" for block in range(self.blocks)):
            norms += [f"{prefix}.input_layernorm.weight", f"{prefix}.post_attention_layernorm.weight"]
            for name, shape in self.projections().items():
                shapes[f"{prefix}.{name}.weight"] = shape
                if self.model_type == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
                    shapes[f"{prefix}.{name}.bias"] = shape[:1]
        noise = torch.empty(max(map(math.prod, shapes.values())) + len(shapes), dtype=torch.bfloat16)
        noise.normal_(0, 0.02, generator=generator)
        weights = {name: noise[i : i + math.prod(shape)].view(shape) for i, (name, shape) in enumerate(shapes.items())}
        return weights | dict.fromkeys(norms, torch.ones(self.hidden_size, dtype=torch.bfloat16))


# Untied, since `torch.distributed.pipelining` cannot tie weights across stages.
SMOLLM2_135M = LlamaShape("llama", 30, 576, 1536, 9, 3, 49152, length=256)
QWEN_500M = LlamaShape("qwen2", 24, 896, 4864, 14, 2, 151936, length=1024, tied=True)
QWEN_1500M = LlamaShape("qwen2", 28, 1536, 8960, 12, 2, 151936, length=1024, tied=True)
# The sizes of Granite 3.1 1B-A400M.
EXPERTS_1B = LlamaShape("mixtral", 24, 1024, 512, 16, 8, 49152, length=1024, tied=True, experts=32, top_k=8)
LLAMA_3_8B = LlamaShape("llama", 32, 4096, 14336, 32, 8, 128256, length=1024)
