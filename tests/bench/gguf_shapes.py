"""The metadata and tensors of a GGUF file for each kind of shape that is timed against peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gguf

Config = dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # the inputs last
    kind: str = "layer"  # "layer", "head", "expert", or "float" for one that is not quantized
    value: float | None = None  # of all of a float tensor; otherwise small and seeded


def norm(name: str, size: int) -> Tensor:
    return Tensor(f"{name}.weight", (size,), "float", 1.0)


def matrix(name: str, outputs: int, inputs: int, kind: str = "layer") -> Tensor:
    return Tensor(f"{name}.weight", (outputs, inputs), kind)


def attention(config: Config, size: int, queries: int = 1) -> Iterator[Tensor]:
    hidden, width = config["hidden_size"], config["num_attention_heads"] * size
    yield matrix("attn_q", queries * width, hidden)
    for name in ("attn_k", "attn_v"):
        yield matrix(name, config["num_key_value_heads"] * size, hidden)
    yield matrix("attn_output", hidden, width)


def mlp(hidden: int, size: int) -> Iterator[Tensor]:
    yield from (matrix(name, size, hidden) for name in ("ffn_gate", "ffn_up"))
    yield matrix("ffn_down", hidden, size)


def llama_layer(config: Config, _layer: int) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield from (norm(name, hidden) for name in ("attn_norm", "ffn_norm"))
    yield from attention(config, hidden // config["num_attention_heads"])
    yield from mlp(hidden, config["intermediate_size"])


def llama_ends(config: Config, writer: gguf.GGUFWriter) -> list[Tensor]:
    writer.add_feed_forward_length(config["intermediate_size"])
    return []


def qwen35_layer(config: Config, layer: int) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    yield from (norm(name, hidden) for name in ("attn_norm", "post_attention_norm"))
    yield from mlp(hidden, config["intermediate_size"])
    if (layer + 1) % config["full_attention_interval"] == 0:
        yield from attention(config, config["head_dim"], queries=2)
        yield from (norm(name, config["head_dim"]) for name in ("attn_q_norm", "attn_k_norm"))
        return
    values = heads * config["linear_value_head_dim"]
    channels = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    yield matrix("attn_qkv", channels, hidden)
    yield matrix("attn_gate", values, hidden)
    yield from (matrix(name, heads, hidden) for name in ("ssm_alpha", "ssm_beta"))
    yield matrix("ssm_conv1d", channels, config["linear_conv_kernel_dim"], "float")
    yield Tensor("ssm_dt.bias", (heads,), "float")
    yield Tensor("ssm_a", (heads,), "float", -0.1)
    yield norm("ssm_norm", config["linear_value_head_dim"])
    yield matrix("ssm_out", hidden, values)


def qwen35_ends(config: Config, writer: gguf.GGUFWriter) -> list[Tensor]:
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    return []


def gemma4_shares_kv(config: Config, layer: int) -> bool:
    return bool(layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"])


def gemma4_mlp_size(config: Config, layer: int) -> int:
    return int(config["intermediate_size"] * (2 if gemma4_shares_kv(config, layer) else 1))


def gemma4_layer(config: Config, layer: int) -> Iterator[Tensor]:
    hidden, extra = config["hidden_size"], config["hidden_size_per_layer_input"]
    is_full = config["layer_types"][layer] == "full_attention"
    size = config["global_head_dim" if is_full else "head_dim"]
    for name in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"):
        yield norm(name, hidden)
    # Published files hold the keys and values that the sharing layers never use.
    yield from attention(config, size)
    yield from (Tensor(f"attn_{part}_norm.weight", (size,), "float", 0.25) for part in "qk")
    yield from mlp(hidden, gemma4_mlp_size(config, layer))
    yield matrix("inp_gate", extra, hidden)
    yield matrix("proj", hidden, extra)
    yield norm("layer_output_scale", 1)


def gemma4_ends(config: Config, writer: gguf.GGUFWriter) -> list[Tensor]:
    layers, extra = config["num_hidden_layers"], config["hidden_size_per_layer_input"]
    writer.add_feed_forward_length([gemma4_mlp_size(config, layer) for layer in range(layers)])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config["global_head_dim"])
    for add in (
        writer.add_key_length_swa,
        writer.add_value_length_swa,
        writer.add_rope_dimension_count_swa,
    ):
        add(config["head_dim"])
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([kind != "full_attention" for kind in config["layer_types"]])
    writer.add_shared_kv_layers(config["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(extra)
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    return [
        norm("rope_freqs", config["global_head_dim"] // 2),
        matrix("per_layer_token_embd", config["vocab_size"], layers * extra),
        matrix("per_layer_model_proj", layers * extra, config["hidden_size"]),
        norm("per_layer_proj_norm", extra),
    ]


def gpt_oss_layer(config: Config, _layer: int) -> Iterator[Tensor]:
    hidden, size = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    yield from (norm(name, hidden) for name in ("attn_norm", "post_attention_norm"))
    yield norm("attn_sinks", config["num_attention_heads"])
    for weights in (
        *attention(config, config["head_dim"]),
        matrix("ffn_gate_inp", experts, hidden, "float"),
        Tensor("ffn_gate_exps.weight", (experts, size, hidden), "expert"),
        Tensor("ffn_up_exps.weight", (experts, size, hidden), "expert"),
        Tensor("ffn_down_exps.weight", (experts, hidden, size), "expert"),
    ):
        yield weights
        yield Tensor(weights.name.replace(".weight", ".bias"), weights.shape[:-1], "float")


def gpt_oss_ends(config: Config, writer: gguf.GGUFWriter) -> list[Tensor]:
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_expert_feed_forward_length(config["intermediate_size"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_rope_freq_base(150000)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32)
    writer.add_rope_scaling_orig_ctx_len(4096)
    return [matrix("output", config["vocab_size"], config["hidden_size"], "head")]


@dataclass(frozen=True)
class Architecture:
    name: str
    layer: Callable[[Config, int], Iterator[Tensor]]
    # Writes the metadata of its own, and gives its other tensors outside the layers.
    ends: Callable[[Config, gguf.GGUFWriter], list[Tensor]]


ARCHITECTURES = {
    "llama": Architecture("llama", llama_layer, llama_ends),
    "qwen3_5_text": Architecture("qwen35", qwen35_layer, qwen35_ends),
    "gemma4_text": Architecture("gemma4", gemma4_layer, gemma4_ends),
    "gpt_oss": Architecture("gpt-oss", gpt_oss_layer, gpt_oss_ends),
}


def describe(config: Config, writer: gguf.GGUFWriter) -> Iterator[Tensor]:
    """Writes the metadata, and gives the tensors."""
    architecture = ARCHITECTURES[config["model_type"]]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    yield matrix("token_embd", config["vocab_size"], config["hidden_size"], "head")
    yield norm("output_norm", config["hidden_size"])
    yield from architecture.ends(config, writer)
    for layer in range(config["num_hidden_layers"]):
        for tensor in architecture.layer(config, layer):
            yield Tensor(f"blk.{layer}.{tensor.name}", tensor.shape, tensor.kind, tensor.value)
