"""Writes tests/fixtures/models: a tiny seeded checkpoint of each family, and its scores.

Also writes model_variants.json: other settings for the same weights, and their scores. All scores
are those of `transformers` in float32. Needs torch and transformers.
"""

import json
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "models"
VOCABULARY = 331
SCORED_TOKENS = 150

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
]


def randomize(model: torch.nn.Module, norm_mean: float) -> None:
    """The usual initial weights are so small that attention and biases would hardly matter."""
    for name, parameter in model.named_parameters():
        is_norm = parameter.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=norm_mean if is_norm else 0.0, std=0.2)


def score(folder: Path, tokens: torch.Tensor) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
    return [round(x, 6) for x in logprobs.gather(1, tokens[1:, None])[:, 0].tolist()]


def write_fixture(family: str, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    torch.manual_seed(sum(family.encode()))
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=None, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Gemma adds 1 to its norms' weights.
    randomize(model, norm_mean=0.0 if family.startswith("gemma") else 1.0)
    folder = FOLDER / family
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size="80KB" if family == "llama" else "1GB")
    (folder / "generation_config.json").unlink()

    tokens = torch.randint(VOCABULARY, (SCORED_TOKENS,))
    expected = {"tokens": tokens.tolist(), "logprobs": score(folder, tokens)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def score_variant(variant: Variant) -> list[float]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(FOLDER / variant.family, temporary, dirs_exist_ok=True))
        config = json.loads((folder / "config.json").read_text()) | variant.changes
        for key in variant.removed:
            del config[key]
        (folder / "config.json").write_text(json.dumps(config))
        tokens = json.loads((folder / "expected.json").read_text())["tokens"]
        return score(folder, torch.tensor(tokens))


if __name__ == "__main__":
    for family, (dtype, settings) in MODELS.items():
        write_fixture(family, dtype, settings)
    lines = [json.dumps(asdict(each) | {"logprobs": score_variant(each)}) for each in VARIANTS]
    (FOLDER.parent / "model_variants.json").write_text(
        '{"variants": [\n' + ",\n".join(lines) + "\n]}\n"
    )
