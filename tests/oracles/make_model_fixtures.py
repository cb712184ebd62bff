"""Writes tests/fixtures/models: a tiny seeded checkpoint of each family, and its scores.

The scores are those of `transformers` in float32. Needs torch and transformers.
"""

import json
import shutil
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
}


def randomize(model: torch.nn.Module) -> None:
    """The usual initial weights are so small that attention and biases would hardly matter."""
    for name, parameter in model.named_parameters():
        is_norm = parameter.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=1.0 if is_norm else 0.0, std=0.2)


def write_fixture(family: str, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    torch.manual_seed(sum(family.encode()))
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=None, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    folder = FOLDER / family
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size="80KB" if family == "llama" else "1GB")
    (folder / "generation_config.json").unlink()

    saved = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = torch.randint(VOCABULARY, (SCORED_TOKENS,))
    with torch.no_grad():
        logprobs = saved(tokens[None]).logits[0, :-1].log_softmax(-1)
    scores = logprobs.gather(1, tokens[1:, None])[:, 0]
    expected = {"tokens": tokens.tolist(), "logprobs": [round(x, 6) for x in scores.tolist()]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for family, (dtype, settings) in MODELS.items():
        write_fixture(family, dtype, settings)
