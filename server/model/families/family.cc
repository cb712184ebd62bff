#include "server/model/families/family.h"

#include <array>
#include <utility>

namespace bitsift {
namespace {

Family Llama() {
  return {
      .name = "llama",
      .norm = NormKind::kRms,
      .keys = {.hidden_size = {"hidden_size"},
               .layers = {"num_hidden_layers"},
               .heads = {"num_attention_heads"},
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

Family Mistral() {
  Family family = Llama();
  family.name = "mistral";
  family.keys.kv_heads.fallback = 8;
  family.keys.mlp_size.fallback = 14336;
  family.keys.context.fallback = 131072;
  family.keys.qkv_bias = family.keys.attention_output_bias = family.keys.mlp_bias = {};
  family.keys.window.size = {"sliding_window", 4096};
  return family;
}

// What `transformers` calls a Mistral that has "layer_types".
Family Ministral() {
  Family family = Mistral();
  family.name = "ministral";
  return family;
}

Family Phi3() {
  Family family = Mistral();
  family.name = "phi3";
  family.keys.kv_heads.fallback = 0;
  family.keys.mlp_size.fallback = 8192;
  family.keys.context.fallback = 4096;
  family.keys.norm_epsilon.fallback = 1e-5;
  family.keys.rope.share.key = "partial_rotary_factor";
  family.keys.rope.original_context = 4096;
  family.keys.window.size.fallback = 0;
  family.tensors.qkv = {"self_attn.qkv_proj"};
  family.tensors.mlp_input = {"mlp.gate_up_proj"};
  family.tensors.fused_gate = true;
  return family;
}

Family Gemma2() {
  Family family = Llama();
  family.name = "gemma2";
  ConfigKeys& keys = family.keys;
  keys.vocabulary.fallback = 256000;
  keys.hidden_size.fallback = 2304;
  keys.layers.fallback = 26;
  keys.heads.fallback = 8;
  keys.kv_heads.fallback = 4;
  keys.head_size.fallback = 256;
  keys.mlp_size.fallback = 9216;
  keys.context.fallback = 8192;
  keys.activation = {"hidden_activation", "gelu_pytorch_tanh"};
  keys.tied_head.fallback = true;
  keys.mlp_bias = {};
  keys.scale_by_head_size = {};
  keys.scale_by_size = {"query_pre_attn_scalar", 256};
  keys.scale_embedding = true;
  keys.score_cap = {"attn_logit_softcapping", 50};
  keys.logit_cap = {"final_logit_softcapping", 30};
  keys.window = {.size = {"sliding_window", 4096}, .period = {.fallback = 2}};
  family.tensors.attention_output_norm = "post_attention_layernorm";
  family.tensors.mlp_norm = "pre_feedforward_layernorm";
  family.tensors.mlp_output_norm = "post_feedforward_layernorm";
  family.tensors.norm_offset = 1;
  return family;
}

Family Gemma3Text() {
  Family family = Gemma2();
  family.name = "gemma3_text";
  ConfigKeys& keys = family.keys;
  keys.vocabulary.fallback = 262208;
  keys.context.fallback = 131072;
  // `transformers` accepts this key and then caps nothing, so its meaning is unclear.
  keys.unsupported.push_back(std::exchange(keys.score_cap, {}).key);
  keys.logit_cap.fallback = 0;
  keys.rope.base.fallback = 1e6;
  keys.rope.window_base = {"rope_local_base_freq", 10000};
  keys.window.period = {"sliding_window_pattern", 6};
  family.tensors.query_norm = "self_attn.q_norm";
  family.tensors.key_norm = "self_attn.k_norm";
  return family;
}

// The text model of a checkpoint that also sees images.
Family Gemma3() {
  Family family = Gemma3Text();
  family.name = "gemma3";
  family.keys.section = "text_config";
  // Here `transformers` does not cap the logits either.
  family.keys.unsupported.push_back(std::exchange(family.keys.logit_cap, {}).key);
  family.tensors.body = "model.language_model.";
  family.tensors.other_parts = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                                "model.multi_modal_projector."};
  family.tensors.renamings = {{"language_model.lm_head.", "lm_head."},
                              {"language_model.model.", family.tensors.body},
                              {"language_model.", family.tensors.body}};
  return family;
}

Family Qwen2() {
  Family family = Llama();
  family.name = "qwen2";
  family.keys.mlp_size.fallback = 22016;
  family.keys.context.fallback = 32768;
  family.keys.qkv_bias = {.fallback = true};
  family.keys.attention_output_bias = {.fallback = false};
  family.keys.mlp_bias = {.fallback = false};
  family.keys.window = {.size = {"sliding_window", 4096},
                        .enabled = {"use_sliding_window", false},
                        .first_layer = {"max_window_layers", 28}};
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
  Family family = Mistral();
  family.name = "mixtral";
  family.keys.norm_epsilon.fallback = 1e-5;
  family.keys.rope.base.fallback = 1e6;
  family.keys.window.size.fallback = 0;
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
  family.keys.window.first_layer = {};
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
  family.keys.window = {};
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
      .keys = {.hidden_size = {"n_embd"},
               .layers = {"n_layer"},
               .heads = {"n_head"},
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

Family GptNeo() {
  Family family = Gpt2();
  family.name = "gpt_neo";
  ConfigKeys& keys = family.keys;
  keys.hidden_size = {"hidden_size"};
  keys.layers = {"num_layers"};
  keys.heads = {"num_heads"};
  keys.mlp_size = {"intermediate_size"};
  keys.context = {"max_position_embeddings", 2048};
  keys.qkv_bias = keys.scale_by_head_size = keys.scale_by_layer = {};
  keys.window = {.size = {"window_size", 256}, .patterns = "attention_types"};
  TensorNames& tensors = family.tensors;
  tensors.qkv = {"attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"};
  tensors.attention_output = "attn.attention.out_proj";
  tensors.buffers = {".attention.bias", ".attention.masked_bias"};
  tensors.transposed = false;
  return family;
}

Family GptNeoX() {
  return {
      .name = "gpt_neox",
      .norm = NormKind::kLayer,
      .keys = {.hidden_size = {"hidden_size"},
               .layers = {"num_hidden_layers"},
               .heads = {"num_attention_heads"},
               .mlp_size = {"intermediate_size", 24576},
               .context = {"max_position_embeddings", 2048},
               .norm_epsilon = {"layer_norm_eps", 1e-5},
               .activation = {"hidden_act", "gelu"},
               .tied_head = {"tie_word_embeddings", false},
               .qkv_bias = {"attention_bias", true},
               .attention_output_bias = {"attention_bias", true},
               .mlp_bias = {.fallback = true},
               .parallel_residual = {"use_parallel_residual", true},
               .rope = {.base = {"rotary_emb_base", 10000}, .share = {"rotary_pct", 0.25}}},
      .tensors = {.body = "gpt_neox.",
                  .embedding = "embed_in",
                  .layers = "layers",
                  .attention_norm = "input_layernorm",
                  .qkv = {"attention.query_key_value"},
                  .attention_output = "attention.dense",
                  .mlp_norm = "post_attention_layernorm",
                  .mlp_input = {"mlp.dense_h_to_4h"},
                  .mlp_output = "mlp.dense_4h_to_h",
                  .final_norm = "final_layer_norm",
                  .head = "embed_out",
                  .buffers = {".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"},
                  .renamings = {{"lm_head.", "embed_out."}},
                  .qkv_by_head = true},
  };
}

}  // namespace

std::span<const Family> Families() {
  static const std::array families = {
      Llama(), Mistral(), Ministral(), Phi3(),    Gemma2(),  Gemma3Text(), Gemma3(), Qwen2(),
      Qwen3(), Gpt2(),    GptNeo(),    GptNeoX(), Mixtral(), Qwen3Moe(),   Olmoe(),  GraniteMoe()};
  return families;
}

}  // namespace bitsift
