"""The settings of the tiny checkpoints in tests/fixtures/models, and of their variants."""

from dataclasses import dataclass
from typing import Any

import torch

VOCABULARY = 331

# No size is a multiple of a kernel's tile, and few are equal, so that a mix-up shows.
DECODER: dict[str, Any] = {
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
}
MIXTURE = DECODER | {
    "intermediate_size": 24,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "pad_token_id": None,
    "tie_word_embeddings": True,
}
# A window ends inside a KV page, and is longer than one.
WINDOWED = DECODER | {
    "intermediate_size": 40,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "sliding_window": 21,
    "pad_token_id": None,
    "tie_word_embeddings": True,
}
GEMMA = WINDOWED | {"head_dim": 24, "query_pre_attn_scalar": 10}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0},
    },
}
PHI3_FACTORS = {
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.2, 1.9, 3.0, 4.4, 6.0, 8.0],
}
MODELS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "llama": (
        torch.bfloat16,
        DECODER
        | {
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "rms_norm_eps": 0.05,
            "mlp_bias": True,
            "tie_word_embeddings": False,
            # Leaves some pairs as they are, blends some and slows the rest.
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "qwen2": (
        torch.float16,
        DECODER
        | {
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 3000.0},
        },
    ),
    "qwen3": (
        torch.bfloat16,
        DECODER
        | {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 24,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "mixtral": (torch.float16, MIXTURE | {"num_local_experts": 4}),
    "qwen3_moe": (
        torch.bfloat16,
        MIXTURE
        | {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [1],
            "num_experts": 5,
            "moe_intermediate_size": 40,
            "norm_topk_prob": True,
        },
    ),
    "olmoe": (torch.float16, MIXTURE | {"num_experts": 8, "num_experts_per_tok": 3}),
    "granitemoe": (
        torch.float16,
        MIXTURE
        | {
            "num_local_experts": 5,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
    "gpt2": (
        torch.float32,
        {
            "n_embd": 48,
            "n_inner": 88,
            "n_layer": 2,
            "n_head": 3,
            "n_positions": 256,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
    "mistral": (torch.float16, WINDOWED | {"head_dim": 24}),
    "gemma2": (
        torch.float16,
        GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3_text": (torch.bfloat16, GEMMA3),
    "gemma3": (
        torch.float16,
        {
            "text_config": GEMMA3 | {"vocab_size": VOCABULARY},
            "vision_config": {
                "hidden_size": 4,
                "intermediate_size": 4,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": 2,
                "patch_size": 2,
                "vision_use_head": False,
            },
            "mm_tokens_per_image": 1,
        },
    ),
    "phi3": (
        torch.float16,
        WINDOWED
        | {
            "original_max_position_embeddings": 64,
            "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75}
            | PHI3_FACTORS,
        },
    ),
    "gpt_neo": (
        torch.float16,
        {
            "hidden_size": 48,
            "intermediate_size": 40,
            "num_layers": 3,
            "num_heads": 6,
            "max_position_embeddings": 256,
            "attention_types": [[["local"], 1], [["global", "local"], 1]],
            "window_size": 21,
        },
    ),
    "gpt_neox": (torch.float16, DECODER | {"intermediate_size": 40, "num_attention_heads": 2}),
}
GATED_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 8,
    # Otherwise the norm blows up a head whose query misses its keys, and rounding decides its sign.
    "rms_norm_eps": 0.002,
}
SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
SMALL = DECODER | {
    "intermediate_size": 40,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "pad_token_id": None,
    "tie_word_embeddings": True,
}
MROPE = {"rope_type": "default", "rope_theta": 700.0, "mrope_section": [4, 2, 2]}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 4,
    "num_heads": 1,
    "patch_size": 1,
    "out_hidden_size": 48,
    "num_position_embeddings": 4,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 2,
    "patch_size": 1,
}
LFM = SMALL | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = WINDOWED | {
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
# The scored text passes the original context twice.
MISTRAL_YARN = {
    "rope_type": "yarn",
    "rope_theta": 600.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.4,
}
SIGMOID = SMALL | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
    "routed_scaling_factor": 1.7,
}
LATENT = SIGMOID | {
    "num_key_value_heads": 3,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE_HYBRID = (
    SMALL
    | GRANITE
    | {
        "layer_types": ["linear_attention", FULL],
        "intermediate_size": 16,
        "shared_intermediate_size": 24,
        "mamba_n_heads": 6,
        "mamba_d_state": 24,
    }
)


def wrapped(text: dict[str, Any], **others: Any) -> dict[str, Any]:
    special = {"bos_token_id": None, "eos_token_id": None}
    text_config = text | special | {"vocab_size": VOCABULARY}
    return {"text_config": text_config, "tie_word_embeddings": True} | others


# A fixture is named after its model type, unless "model_type" gives that.
MODELS |= {
    name: (torch.float16, settings)
    for name, settings in {
        "qwen3_5": wrapped(
            SMALL
            | GATED_DELTA
            | {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}},
            vision_config=QWEN_VISION,
        ),
        "qwen3_5_moe_text": SMALL | GATED_DELTA | SHARED_EXPERT,
        "qwen3_next": SMALL | GATED_DELTA | SHARED_EXPERT | {"mlp_only_layers": [1]},
        "qwen3_vl": wrapped(
            SMALL | {"head_dim": 16, "rope_parameters": MROPE},
            vision_config=QWEN_VISION | {"deepstack_visual_indexes": []},
        ),
        "qwen3_vl_moe": wrapped(
            SMALL | SHARED_EXPERT | {"rope_parameters": MROPE},
            vision_config=QWEN_VISION | {"deepstack_visual_indexes": []},
        ),
        "qwen2_5_vl": wrapped(SMALL | {"rope_parameters": MROPE}, vision_config=QWEN_VISION),
        "idefics3": wrapped(
            SMALL | {"model_type": "llama"}, vision_config=VISION, pad_token_id=None
        ),
        "lfm2": LFM | {"intermediate_size": 55, "block_multiple_of": 8, "conv_bias": True},
        "lfm2_moe": LFM | SHARED_EXPERT | {"num_dense_layers": 1, "routed_scaling_factor": 1.3},
        "lfm3": LFM
        | {"layer_types": ["conv", SLIDING, FULL], "head_dim": 24, "sliding_window": 21},
        "gemma4_text": GEMMA4
        | {
            "num_hidden_layers": 4,
            "intermediate_size": 24,
            "layer_types": [SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 5.0,
        },
        "gemma4": wrapped(
            GEMMA4
            | {
                "layer_types": [SLIDING, FULL],
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
                "num_global_key_value_heads": 1,
                "attention_k_eq_v": True,
                "hidden_size_per_layer_input": 0,
                "enable_moe_block": True,
                "num_experts": 5,
                "top_k_experts": 2,
                "moe_intermediate_size": 16,
                "pad_token_id": 0,
            }
        ),
        "mistral3": wrapped(
            SMALL | {"model_type": "ministral3", "head_dim": 24, "rope_parameters": MISTRAL_YARN},
            vision_config=VISION | {"model_type": "pixtral", "head_dim": 8},
            spatial_merge_size=1,
        ),
        "smollm3": SMALL | {"no_rope_layers": [1, 0]},
        "olmo3": WINDOWED
        | {
            "layer_types": [SLIDING, FULL],
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 300.0},
                FULL: {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0}
                | {"original_max_position_embeddings": 64},
            },
        },
        "granite": SMALL | GRANITE,
        "muse_glimmer": wrapped(
            WINDOWED
            | {"head_dim": 24, "qk_scale_factor": 1.4, "post_norm_eps": 0.3}
            | {"output_multiplier": 0.8, "final_logit_softcapping": 5.0},
            vision_config=VISION,
            out_hidden_size=32,
            projector_hidden_size=4,
        ),
        "gpt_oss": WINDOWED
        | {
            "intermediate_size": 24,
            "head_dim": 24,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "truncate": False}
            | {"original_max_position_embeddings": 64},
        },
        "glm4_moe": SIGMOID
        | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
        "minimax_m2": MIXTURE
        | {"head_dim": 24, "rotary_dim": 12, "num_local_experts": 5, "intermediate_size": 16},
        "laguna": WINDOWED
        | SHARED_EXPERT
        | {
            "head_dim": 16,
            "layer_types": [FULL, SLIDING],
            "num_attention_heads_per_layer": [3, 5],
            "moe_routed_scaling_factor": 1.6,
            "moe_router_logit_softcapping": 3.0,
        },
        "deepseek_v3": LATENT
        | {
            "first_k_dense_replace": 1,
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 600.0, "factor": 8.0}
            | {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 0.7},
        },
        "glm4_moe_lite": LATENT | {"q_lora_rank": None, "rope_interleave": False},
        "mistral4": wrapped(
            LATENT | {"model_type": "mistral4", "rope_parameters": MISTRAL_YARN},
            model_type="mistral3",
            vision_config=VISION | {"model_type": "pixtral", "head_dim": 8},
            spatial_merge_size=1,
        ),
        "nemotron_h": SIGMOID
        | {
            "num_hidden_layers": 5,
            "hybrid_override_pattern": "ME*-M",
            "head_dim": 16,
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "n_groups": 2,
            "ssm_state_size": 24,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 24,
            "moe_latent_size": 32,
            "tie_word_embeddings": False,
        },
        "granitemoehybrid": GRANITE_HYBRID | {"num_local_experts": 5},
        "granite_mamba": GRANITE_HYBRID
        | {
            "model_type": "granitemoehybrid",
            "num_local_experts": 0,
            "mamba_proj_bias": True,
            "position_embedding_type": "rope",
        },
    }.items()
}


@dataclass
class Variant:
    """A fixture with `changes` made to its config.json, and without the keys `removed`."""

    name: str
    family: str
    changes: dict[str, Any]
    removed: tuple[str, ...] = ()
    context: int = 0  # to serve it with


NEW_ROPE = ("rope_parameters",)
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 21}
LAST_LAYER_SLIDES = {"layer_types": ["full_attention", "sliding_attention"]}
VARIANTS = [
    Variant("no_window", "mistral", {"sliding_window": None}),
    Variant("layer_types", "mistral", LAST_LAYER_SLIDES),
    Variant("ministral", "mistral", {"model_type": "ministral"}),
    Variant("window", "mixtral", {"sliding_window": 21}),
    Variant("window", "qwen2", QWEN_WINDOW | {"max_window_layers": 1}, ("layer_types",)),
    Variant("unused_window", "qwen2", {"sliding_window": 21, "max_window_layers": 0}),
    Variant("layer_types", "qwen3", QWEN_WINDOW | LAST_LAYER_SLIDES),
    Variant("window", "qwen3_moe", QWEN_WINDOW),
    Variant("old_linear", "llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}, NEW_ROPE),
    Variant(
        "old_yarn",
        "qwen2",
        {"max_position_embeddings": 128, "rope_scaling": {"type": "yarn"} | YARN},
        NEW_ROPE,
    ),
    Variant(
        "tuned_yarn",
        "qwen3",
        {
            "rope_parameters": YARN
            | {"rope_type": "yarn", "rope_theta": 300.0, "beta_fast": 9.0, "beta_slow": 2.0}
            | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
        },
    ),
    Variant(
        "partial_yarn",
        "gpt_neox",
        {
            "rope_parameters": YARN
            | {"rope_type": "yarn", "partial_rotary_factor": 0.5, "attention_factor": 0.9}
        },
    ),
    Variant("short_context", "phi3", {"original_max_position_embeddings": 150}, context=150),
    Variant(
        "old_keys",
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "su"} | PHI3_FACTORS},
        NEW_ROPE,
    ),
    Variant("no_caps", "gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    Variant(
        "defaults",
        "gemma2",
        {"hidden_act": "gelu"},
        ("attn_logit_softcapping", "final_logit_softcapping", "hidden_activation", "layer_types"),
    ),
    Variant(
        "old_keys",
        "gemma3_text",
        {
            "sliding_window_pattern": 2,
            "rope_theta": 700.0,
            "rope_local_base_freq": 60.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        ("layer_types", *NEW_ROPE),
    ),
    Variant("sequential", "gpt_neox", {"use_parallel_residual": False}),
    Variant("old_keys", "gpt_neox", {"rotary_pct": 0.75, "rotary_emb_base": 200}, NEW_ROPE),
    Variant("interval", "qwen3_next", {"full_attention_interval": 2}, ("layer_types",)),
    Variant("indexes", "lfm2", {"full_attn_idxs": [1]}, ("layer_types",)),
    Variant("defaults", "lfm3", {}, NEW_ROPE),
    Variant("old_keys", "gemma4_text", {"global_head_dim": 32}, ("per_layer_config", *NEW_ROPE)),
    Variant("interval", "smollm3", {"no_rope_layer_interval": 1}, ("no_rope_layers",)),
    Variant("defaults", "gpt_oss", {"max_position_embeddings": 131072}, ("layer_types", *NEW_ROPE)),
    Variant("defaults", "laguna", {}, ("mlp_layer_types", "gating", *NEW_ROPE)),
    Variant("old_keys", "minimax_m2", {"rotary_dim": 16}, NEW_ROPE),
    Variant("unnormalized", "deepseek_v3", {"norm_topk_prob": False}),
    Variant("pattern", "nemotron_h", {"hybrid_override_pattern": "ME*-M"}, ("layers_block_type",)),
    Variant("old_types", "granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
    # As in published files. Kimi K2's ramp has no width.
    Variant(
        "old_keys",
        "deepseek_v3",
        {
            "rope_theta": 600.0,
            "rope_scaling": YARN
            | {"type": "yarn", "beta_fast": 1.0, "beta_slow": 1.0}
            | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
        (*NEW_ROPE, "rope_interleave", "head_dim"),
    ),
    Variant(
        "old_keys",
        "olmo3",
        {
            "rope_theta": 500000,
            "rope_scaling": YARN | {"rope_type": "yarn", "attention_factor": 1.2},
        },
        NEW_ROPE,
    ),
    Variant(
        "old_keys",
        "glm4_moe",
        {"rope_theta": 900, "partial_rotary_factor": 0.25, "rope_scaling": None},
        NEW_ROPE,
    ),
    Variant(
        "yarn",
        "laguna",
        {
            "gating": "per-head",
            "partial_rotary_factor": 0.5,
            "rope_parameters": {
                FULL: YARN
                | {"rope_type": "yarn", "rope_theta": 900.0, "partial_rotary_factor": 0.5}
                | {"beta_fast": 64.0, "attention_factor": 1.0},
                SLIDING: {"rope_type": "default", "rope_theta": 70.0, "partial_rotary_factor": 1.0},
            },
        },
    ),
]
