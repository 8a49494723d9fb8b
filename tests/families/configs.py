"""A small config for each family and each kind of RoPE scaling, with every setting chosen so that it shows."""

from tests import oracle

MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.4,
}
GEMMA = {"head_dim": 8, "sliding_window": 5, "query_pre_attn_scalar": 3, "final_logit_softcapping": 1.5}
FIVE_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
QWEN = FIVE_EXPERTS | {"moe_intermediate_size": 12, "use_sliding_window": True, "sliding_window": 6}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}

DENSE = {
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 0.5},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0},
        },
    },
    "granite": MULTIPLIERS | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
    "phi3": {
        "model_type": "phi3",
        "pad_token_id": 0,
        "sliding_window": 7,
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 8,
    },
    "phi4": {
        "model_type": "phi3",
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 16,
    },
    "yarn": {"model_type": "qwen2", "rope_parameters": YARN},
    "yarn, tuned": {
        "rope_parameters": YARN
        | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
    },
}
SPARSE = {
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 5},
    "qwen2_moe": QWEN | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 10},
    "qwen3_moe": QWEN
    | {"model_type": "qwen3_moe", "norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "granitemoe": MULTIPLIERS
    | {"model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    "olmoe": FIVE_EXPERTS | {"model_type": "olmoe", "clip_qkv": 1.0},
}
ALL = DENSE | SPARSE
# Sizes that are whole blocks of NF4.
FOR_NF4 = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}


def make_job(folder, family, **options):
    """Its balancing loss is off, as in `transformers`."""
    unbalanced = {"router_aux_loss_coef": 0.0} if family in SPARSE else {}
    return oracle.make_job(folder, model=oracle.LLAMA | ALL[family] | unbalanced, **options)
