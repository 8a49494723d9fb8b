"""Builds the architectures of `transformers` small, with random weights."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
LAYERS = 4
MOST_PARAMETERS = 30e6

SIZES = {
    r"(padded_|unpadded_|decoder_|src_|tgt_|text_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|n_embd|d_model|dim|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim": 32,
    r"(in|out)put_embedding_size|attention_hidden_size|lru_width|hidden_size_global": 32,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|d_ff|dff|d_inner|dim_ff": 64,
    r"feed_forward_size|hidden_dim": 64,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|num_blocks": LAYERS,
    r"num_(en|de)coder_attention_heads|num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads": 4,
    r"num_key_value_heads|num_kv_heads|linear_num_(key|value)_heads": 4,
    r"(attention_|global_|v_|qk_nope_|qk_rope_|linear_key_|linear_value_)?head_dim|d_kv|d_head|dim_head|kv_channels": 8,
    r"(kv|q)_lora_rank|hidden_size_per_layer_input": 16,
    r"rotary_dim": 4,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|n_groups|mamba_n_groups|mamba_ngroups": 1,
    r"max_position_embeddings|n_positions|max_seq_len|context_length": 64,
    r"(mamba_)?chunk_size|state_size|mamba_d_state|ssm_state_size": 8,
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id": 1,
    r".*(dropout|pdrop|layerdrop|jitter|drop_path).*": 0.0,
    r"num_kv_shared_layers": 0,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_ssm": 64}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
# What the rules above get wrong.
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False, "patch_size": 4},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_routed_experts": 4},
    "falcon_h1": MAMBA,
    "gemma3n_text": {"layer_types": ALTERNATING, "num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {"layer_types": ALTERNATING, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 4},
    "olmo_hybrid": LINEAR,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "local_attn_chunk_length": 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "use_cache": False},
    "zamba": {
        "use_mamba_kernels": False,
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 8},
}


def small_config(kind, **changes):
    """`kind` is a config class."""
    default = kind()
    accepted = inspect.signature(kind.__init__).parameters
    fields = {}
    for key, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[key] = small_config(type(value))
        elif key not in accepted:
            continue
        elif key == "is_decoder" and kind.model_type in CAUSAL:
            fields[key] = True
        elif type(value) in (int, float):
            for pattern, size in SIZES.items():
                if re.fullmatch(pattern, key):
                    fields[key] = type(value)(size)
    return kind(**fields | SPECIAL.get(kind.model_type, {}) | changes)


def build(model_type, auto=transformers.AutoModelForCausalLM, seed=0, **changes):
    config = small_config(transformers.CONFIG_MAPPING[model_type], **changes)
    with torch.device("meta"):
        size = sum(each.numel() for each in auto.from_config(copy.deepcopy(config)).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(seed)
    return auto.from_config(config).float().train()


def token_batch(samples=5, length=12, seed=0, padded=True):
    """All rows are padded alike, so every way to count a microbatch's labels weighs it by its samples."""
    tokens = torch.randint(3, VOCABULARY, (samples, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(tokens)
    mask[:, -2:] = not padded
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}
