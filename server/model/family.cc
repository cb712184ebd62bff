#include "server/model/family.h"

#include <array>

namespace bitsift {
namespace {

Family Llama() {
  return {
      .name = "llama",
      .norm = NormKind::kRms,
      .keys = {.hidden_size = "hidden_size",
               .layers = "num_hidden_layers",
               .heads = "num_attention_heads",
               .kv_heads = {"num_key_value_heads"},
               .head_size = {"head_dim"},
               .mlp_size = {"intermediate_size", 11008},
               .context = {"max_position_embeddings", 2048},
               .norm_epsilon = {"rms_norm_eps", 1e-6},
               .activation = {"hidden_act", "silu"},
               .tied_head = {"tie_word_embeddings", false},
               .qkv_bias = {"attention_bias", false},
               .attention_output_bias = {"attention_bias", false},
               .mlp_bias = {"mlp_bias", false}},
      .tensors = {.body = "model.",
                  .embedding = "embed_tokens",
                  .layers = "layers",
                  .attention_norm = "input_layernorm",
                  .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                  .attention_output = "self_attn.o_proj",
                  .mlp_norm = "post_attention_layernorm",
                  .mlp_input = {"mlp.gate_proj", "mlp.up_proj"},
                  .mlp_output = "mlp.down_proj",
                  .final_norm = "norm",
                  .head = "lm_head",
                  .buffers = {"rotary_emb.inv_freq"}},
  };
}

Family Qwen2() {
  Family family = Llama();
  family.name = "qwen2";
  family.keys.mlp_size.fallback = 22016;
  family.keys.context.fallback = 32768;
  family.keys.qkv_bias = {.fallback = true};
  family.keys.attention_output_bias = {.fallback = false};
  family.keys.mlp_bias = {.fallback = false};
  return family;
}

Family Qwen3() {
  Family family = Qwen2();
  family.name = "qwen3";
  family.keys.head_size.fallback = 128;
  family.keys.qkv_bias = {"attention_bias", false};
  family.keys.attention_output_bias = {"attention_bias", false};
  family.tensors.query_norm = "self_attn.q_norm";
  family.tensors.key_norm = "self_attn.k_norm";
  return family;
}

Family Mixtral() {
  Family family = Llama();
  family.name = "mixtral";
  family.keys.context.fallback = 131072;
  family.keys.norm_epsilon.fallback = 1e-5;
  family.keys.qkv_bias = family.keys.attention_output_bias = family.keys.mlp_bias = {};
  family.keys.rope_base = 1e6;
  family.keys.unsupported = {"sliding_window"};
  family.keys.experts = {8, {"num_experts_per_tok", 2}, {"intermediate_size", 14336}};
  family.tensors.experts = {
      "block_sparse_moe.gate", "block_sparse_moe.experts", {"w1", "w3"}, "w2"};
  return family;
}

Family Qwen3Moe() {
  Family family = Qwen3();
  family.name = "qwen3_moe";
  family.keys.head_size.fallback = 0;
  family.keys.mlp_size.fallback = 6144;
  family.keys.experts = {.count = 128,
                         .choices = {"num_experts_per_tok", 8},
                         .size = {"moe_intermediate_size", 768},
                         .renormalize = {"norm_topk_prob", false},
                         .layer_step = {"decoder_sparse_step", 1},
                         .dense_layers = "mlp_only_layers"};
  family.tensors.experts = {"mlp.gate", "mlp.experts", {"gate_proj", "up_proj"}, "down_proj"};
  return family;
}

Family Olmoe() {
  Family family = Qwen3Moe();
  family.name = "olmoe";
  family.keys.context.fallback = 4096;
  family.keys.norm_epsilon.fallback = 1e-5;
  family.keys.unsupported = {"clip_qkv"};
  family.keys.experts = {
      64, {"num_experts_per_tok", 8}, {"intermediate_size", 2048}, {"norm_topk_prob", false}};
  family.tensors.norms_span_heads = true;
  return family;
}

Family GraniteMoe() {
  Family family = Llama();
  family.name = "granitemoe";
  family.keys.mlp_bias = {};
  family.keys.scale_by_head_size = {};
  family.keys.embedding_multiplier.key = "embedding_multiplier";
  family.keys.attention_multiplier.key = "attention_multiplier";
  family.keys.residual_multiplier.key = "residual_multiplier";
  family.keys.logit_divisor.key = "logits_scaling";
  family.keys.experts = {8, {"num_experts_per_tok", 2}, {"intermediate_size", 11008}};
  family.tensors.experts = {.router = "block_sparse_moe.router.layer",
                            .input = {"block_sparse_moe.input_linear"},
                            .output = "block_sparse_moe.output_linear"};
  return family;
}

Family Gpt2() {
  return {
      .name = "gpt2",
      .norm = NormKind::kLayer,
      .keys = {.hidden_size = "n_embd",
               .layers = "n_layer",
               .heads = "n_head",
               .mlp_size = {"n_inner"},
               .context = {"n_positions", 1024},
               .norm_epsilon = {"layer_norm_epsilon", 1e-5},
               .activation = {"activation_function", "gelu_new"},
               .tied_head = {"tie_word_embeddings", true},
               .qkv_bias = {.fallback = true},
               .attention_output_bias = {.fallback = true},
               .mlp_bias = {.fallback = true},
               .scale_by_head_size = {"scale_attn_weights", true},
               .scale_by_layer = {"scale_attn_by_inverse_layer_idx", false}},
      .tensors = {.body = "transformer.",
                  .embedding = "wte",
                  .positions = "wpe",
                  .layers = "h",
                  .attention_norm = "ln_1",
                  .qkv = {"attn.c_attn"},
                  .attention_output = "attn.c_proj",
                  .mlp_norm = "ln_2",
                  .mlp_input = {"mlp.c_fc"},
                  .mlp_output = "mlp.c_proj",
                  .final_norm = "ln_f",
                  .head = "lm_head",
                  .buffers = {".attn.bias", ".attn.masked_bias"},
                  .transposed = true},
  };
}

}  // namespace

std::span<const Family> Families() {
  static const std::array families = {Llama(),   Qwen2(),    Qwen3(), Gpt2(),
                                      Mixtral(), Qwen3Moe(), Olmoe(), GraniteMoe()};
  return families;
}

}  // namespace bitsift
