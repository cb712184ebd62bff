#include "server/checkpoint/gguf/architectures.h"

#include <array>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

using FusedParts = std::vector<GgufFusedTensor::Part>;

// What the converter's --fuse-qkv makes.
absl::StatusOr<FusedParts> SplitQkv(const GgufFusedTensor& fused) {
  const auto get = [&](const char* key, std::optional<int64_t> fallback = std::nullopt) {
    return fused.metadata.Get<int64_t>(absl::StrFormat("%s.%s", fused.architecture.name, key),
                                       fallback);
  };
  ASSIGN_OR_RETURN(const int64_t head_size, ReadHeadSize(fused.metadata, fused.architecture));
  ASSIGN_OR_RETURN(const int64_t heads, get("attention.head_count"));
  ASSIGN_OR_RETURN(int64_t kv_heads, get("attention.head_count_kv", 0));
  if (kv_heads == 0) kv_heads = heads;
  if (kv_heads < 1 || kv_heads > fused.rows / head_size / 3) {
    return Invalid("its %d rows cannot hold q, k and v for %d KV heads of %d", fused.rows, kv_heads,
                   head_size);
  }
  const int64_t kv_rows = kv_heads * head_size;
  return FusedParts{{"attn_q", fused.rows - 2 * kv_rows}, {"attn_k", kv_rows}, {"attn_v", kv_rows}};
}

// What the converter's --fuse-gate-up-exps makes.
absl::StatusOr<FusedParts> SplitExpertGateUp(const GgufFusedTensor& fused) {
  return FusedParts{{"ffn_gate_exps", fused.rows / 2}, {"ffn_up_exps", fused.rows / 2}};
}

// The entries that most architectures share with Llama.
GgufArchitecture Decoder(std::string_view name, std::string_view model_type) {
  return {
      .name = name,
      .model_type = model_type,
      .sizes = {{"embedding_length", "hidden_size"},
                {"block_count", "num_hidden_layers"},
                {"feed_forward_length", "intermediate_size"},
                {"context_length", "max_position_embeddings"},
                {"attention.head_count", "num_attention_heads"}},
      .optional_sizes = {{"attention.head_count_kv", "num_key_value_heads"}},
      .numbers = {{"attention.layer_norm_rms_epsilon", "rms_norm_eps"}},
      .defaults = "{}",
      .modules = {{"token_embd", "model.embed_tokens"},
                  {"output_norm", "model.norm"},
                  {"output", "lm_head"}},
      .layers = "model.layers",
      .layer_modules = {{"attn_norm", "input_layernorm"},
                        {"attn_q", "self_attn.q_proj"},
                        {"attn_k", "self_attn.k_proj"},
                        {"attn_v", "self_attn.v_proj"},
                        {"attn_q_norm", "self_attn.q_norm"},
                        {"attn_k_norm", "self_attn.k_norm"},
                        {"attn_output", "self_attn.o_proj"},
                        {"ffn_norm", "post_attention_layernorm"},
                        {"ffn_gate", "mlp.gate_proj"},
                        {"ffn_up", "mlp.up_proj"},
                        {"ffn_down", "mlp.down_proj"}},
      .fused_modules = {{"attn_qkv", SplitQkv}, {"ffn_gate_up_exps", SplitExpertGateUp}},
  };
}

GgufArchitecture Llama() {
  GgufArchitecture llama = Decoder("llama", "llama");
  llama.with_experts = "mixtral";
  llama.with_window = "mistral";
  llama.optional_sizes.insert({{"expert_count", "num_local_experts"},
                               {"expert_used_count", "num_experts_per_tok"},
                               {"attention.sliding_window", "sliding_window"}});
  llama.layer_modules["ffn_gate_inp"] = "block_sparse_moe.gate";
  llama.expert_modules = {{"ffn_gate_exps", "block_sparse_moe.experts.%d.w1"},
                          {"ffn_up_exps", "block_sparse_moe.experts.%d.w3"},
                          {"ffn_down_exps", "block_sparse_moe.experts.%d.w2"}};
  llama.permutes_qk = true;
  return llama;
}

GgufArchitecture Olmoe() {
  GgufArchitecture olmoe = Decoder("olmoe", "olmoe");
  olmoe.sizes.insert(
      {{"expert_count", "num_experts"}, {"expert_used_count", "num_experts_per_tok"}});
  olmoe.flags = {{"expert_weights_norm", "norm_topk_prob"}};
  olmoe.layer_modules["ffn_gate_inp"] = "mlp.gate";
  olmoe.expert_modules = {{"ffn_gate_exps", "mlp.experts.%d.gate_proj"},
                          {"ffn_up_exps", "mlp.experts.%d.up_proj"},
                          {"ffn_down_exps", "mlp.experts.%d.down_proj"}};
  return olmoe;
}

GgufArchitecture Qwen3Moe() {
  GgufArchitecture qwen = Olmoe();
  qwen.name = "qwen3moe";
  qwen.model_type = "qwen3_moe";
  qwen.sizes["expert_feed_forward_length"] = "moe_intermediate_size";
  qwen.defaults = R"({"norm_topk_prob": true})";
  return qwen;
}

GgufArchitecture GraniteMoe() {
  GgufArchitecture granite = Decoder("granitemoe", "granitemoe");
  granite.sizes.insert(
      {{"expert_count", "num_local_experts"}, {"expert_used_count", "num_experts_per_tok"}});
  granite.numbers.insert({{"embedding_scale", "embedding_multiplier"},
                          {"attention.scale", "attention_multiplier"},
                          {"residual_scale", "residual_multiplier"},
                          {"logit_scale", "logits_scaling"}});
  granite.layer_modules["ffn_gate_inp"] = "block_sparse_moe.router.layer";
  granite.expert_modules = {{"ffn_gate_exps", "block_sparse_moe.input_linear"},
                            {"ffn_up_exps", "block_sparse_moe.input_linear"},
                            {"ffn_down_exps", "block_sparse_moe.output_linear"}};
  granite.permutes_qk = true;
  return granite;
}

GgufArchitecture Gemma2() {
  GgufArchitecture gemma = Decoder("gemma2", "gemma2");
  gemma.optional_sizes["attention.sliding_window"] = "sliding_window";
  gemma.numbers.insert({{"attn_logit_softcapping", "attn_logit_softcapping"},
                        {"final_logit_softcapping", "final_logit_softcapping"}});
  gemma.defaults =
      R"({"sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30})";
  gemma.full_attention_period = 2;
  gemma.layers_of_largest_gemma = 46;
  gemma.layer_modules["post_attention_norm"] = "post_attention_layernorm";
  gemma.layer_modules["ffn_norm"] = "pre_feedforward_layernorm";
  gemma.layer_modules["post_ffw_norm"] = "post_feedforward_layernorm";
  gemma.adds_one_to_norms = true;
  return gemma;
}

GgufArchitecture Gemma3() {
  GgufArchitecture gemma = Gemma2();
  gemma.name = "gemma3";
  gemma.model_type = "gemma3_text";
  gemma.numbers.erase("attn_logit_softcapping");
  gemma.numbers["rope.freq_base_swa"] = "rope_local_base_freq";
  gemma.defaults = R"({"rope_theta": 1e6, "rope_local_base_freq": 10000})";
  gemma.full_attention_period = 6;
  gemma.layers_of_largest_gemma = 62;
  return gemma;
}

GgufArchitecture Phi3() {
  GgufArchitecture phi = Decoder("phi3", "phi3");
  phi.optional_sizes["attention.sliding_window"] = "sliding_window";
  phi.layer_modules["attn_qkv"] = "self_attn.qkv_proj";
  phi.layer_modules["ffn_up"] = "mlp.gate_up_proj";
  return phi;
}

GgufArchitecture GptNeoX() {
  GgufArchitecture neox = Decoder("gptneox", "gpt_neox");
  neox.numbers = {{"attention.layer_norm_epsilon", "layer_norm_eps"}};
  neox.flags = {{"use_parallel_residual", "use_parallel_residual"}};
  neox.rope_base = "rotary_emb_base";
  neox.rotary_fraction = "rotary_pct";
  neox.modules = {{"token_embd", "gpt_neox.embed_in"},
                  {"output_norm", "gpt_neox.final_layer_norm"},
                  {"output", "embed_out"}};
  neox.layers = "gpt_neox.layers";
  neox.layer_modules = {
      {"attn_norm", "input_layernorm"},   {"attn_qkv", "attention.query_key_value"},
      {"attn_output", "attention.dense"}, {"ffn_norm", "post_attention_layernorm"},
      {"ffn_up", "mlp.dense_h_to_4h"},    {"ffn_down", "mlp.dense_4h_to_h"}};
  neox.regroups_qkv = true;
  return neox;
}

GgufArchitecture Gpt2() {
  return {
      .name = "gpt2",
      .model_type = "gpt2",
      .sizes = {{"embedding_length", "n_embd"},
                {"block_count", "n_layer"},
                {"feed_forward_length", "n_inner"},
                {"context_length", "n_positions"},
                {"attention.head_count", "n_head"}},
      .numbers = {{"attention.layer_norm_epsilon", "layer_norm_epsilon"}},
      .defaults = "{}",
      .rope_base = "",
      .modules = {{"token_embd", "transformer.wte"},
                  {"position_embd", "transformer.wpe"},
                  {"output_norm", "transformer.ln_f"},
                  {"output", "lm_head"}},
      .layers = "transformer.h",
      .layer_modules = {{"attn_norm", "ln_1"},
                        {"attn_qkv", "attn.c_attn"},
                        {"attn_output", "attn.c_proj"},
                        {"ffn_norm", "ln_2"},
                        {"ffn_up", "mlp.c_fc"},
                        {"ffn_down", "mlp.c_proj"}},
  };
}

}  // namespace

absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const GgufMetadata& metadata) {
  static const std::array architectures = {Llama(),
                                           Decoder("qwen2", "qwen2"),
                                           Decoder("qwen3", "qwen3"),
                                           Qwen3Moe(),
                                           Olmoe(),
                                           GraniteMoe(),
                                           Gemma2(),
                                           Gemma3(),
                                           Phi3(),
                                           GptNeoX(),
                                           Gpt2()};
  ASSIGN_OR_RETURN(const auto kind, metadata.Get<std::string_view>("general.type", "model"));
  if (kind != "model") {
    return Invalid("the file is no model: its \"general.type\" is %s", Quoted(kind));
  }
  ASSIGN_OR_RETURN(const auto name, metadata.Get<std::string_view>("general.architecture"));
  std::string known;
  for (const GgufArchitecture& architecture : architectures) {
    if (architecture.name == name) return &architecture;
    known.append(known.empty() ? "" : ", ").append(architecture.name);
  }
  return absl::UnimplementedError(
      absl::StrFormat("unknown architecture %s: expected one of %s", Quoted(name), known));
}

absl::StatusOr<int64_t> ReadHeadSize(const GgufMetadata& metadata,
                                     const GgufArchitecture& architecture) {
  const auto get = [&](const char* key, std::optional<int64_t> fallback = std::nullopt) {
    return metadata.Get<int64_t>(absl::StrFormat("%s.%s", architecture.name, key), fallback);
  };
  ASSIGN_OR_RETURN(const int64_t width, get("embedding_length"));
  ASSIGN_OR_RETURN(const int64_t heads, get("attention.head_count"));
  const int64_t usual = heads > 0 ? width / heads : 0;
  ASSIGN_OR_RETURN(const int64_t keys, get("attention.key_length", usual));
  ASSIGN_OR_RETURN(const int64_t values, get("attention.value_length", usual));
  if (keys >= 1 && values == keys) return keys;
  return absl::UnimplementedError(
      absl::StrFormat("heads with keys of %d and values of %d are not supported", keys, values));
}

}  // namespace bitsift::checkpoint
