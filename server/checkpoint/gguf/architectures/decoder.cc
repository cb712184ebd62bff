#include "server/checkpoint/gguf/architectures/decoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/status.h"

namespace bitsift::checkpoint {
namespace {

// For what the converter's --fuse-gate-up-exps makes.
absl::StatusOr<GgufFusedTensor::Parts> SplitExpertGateUp(const GgufFusedTensor& fused) {
  return GgufFusedTensor::Parts{{"ffn_gate_exps", fused.rows / 2}, {"ffn_up_exps", fused.rows / 2}};
}

// A size of attention in the tensor's own layer.
int64_t SizeInLayer(const GgufFusedTensor& fused, const char* member) {
  const Json::json_pointer own(absl::StrFormat("/per_layer_config/%d/%s", fused.layer, member));
  return (fused.config.contains(own) ? fused.config.at(own) : fused.config.at(member))
      .get<int64_t>();
}

}  // namespace

GgufArchitecture GgufDecoder(std::string_view name, std::string_view model_type) {
  return {
      .name = name,
      .model_type = model_type,
      .sizes = {{"embedding_length", "hidden_size"},
                {"feed_forward_length", "intermediate_size"},
                {"context_length", "max_position_embeddings"},
                {"attention.head_count", "num_attention_heads"}},
      .optional_sizes = {{"attention.head_count_kv", "num_key_value_heads"}},
      .numbers = {{"attention.layer_norm_rms_epsilon", "rms_norm_eps"}},
      .tensor_flags = {{"attn_output.bias", "attention_bias"}, {"ffn_down.bias", "mlp_bias"}},
      .steps = {AddGgufHeads, AddGgufRope},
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
                        {"post_attention_norm", "post_attention_layernorm"},
                        {"ffn_gate", "mlp.gate_proj"},
                        {"ffn_up", "mlp.up_proj"},
                        {"ffn_down", "mlp.down_proj"}},
      .fused_modules = {{"attn_qkv", SplitGgufQkv}, {"ffn_gate_up_exps", SplitExpertGateUp}},
  };
}

void AddGgufExperts(GgufArchitecture& architecture, std::string_view count) {
  architecture.sizes.insert(
      {{"expert_count", count}, {"expert_used_count", "num_experts_per_tok"}});
  architecture.layer_modules["ffn_gate_inp"] = "mlp.gate";
  architecture.stacked_modules = {{"ffn_gate_exps", "mlp.experts.%d.gate_proj"},
                                  {"ffn_up_exps", "mlp.experts.%d.up_proj"},
                                  {"ffn_down_exps", "mlp.experts.%d.down_proj"}};
}

void UseMixtralNames(GgufArchitecture& architecture) {
  architecture.layer_modules["ffn_gate_inp"] = "block_sparse_moe.gate";
  architecture.stacked_modules = {{"ffn_gate_exps", "block_sparse_moe.experts.%d.w1"},
                                  {"ffn_up_exps", "block_sparse_moe.experts.%d.w3"},
                                  {"ffn_down_exps", "block_sparse_moe.experts.%d.w2"}};
}

void UseSandwichNames(GgufArchitecture& architecture) {
  architecture.layer_modules["ffn_norm"] = "pre_feedforward_layernorm";
  architecture.layer_modules["post_ffw_norm"] = "post_feedforward_layernorm";
}

absl::Status AddGgufHeads(GgufSettings& settings, Json& config) {
  ASSIGN_OR_RETURN(const int64_t width, settings.GetSize("embedding_length"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> each, settings.GetEach("attention.head_count"));
  const int64_t heads = std::ranges::max(each);
  const int64_t usual = heads > 0 ? width / heads : 0;
  ASSIGN_OR_RETURN(const int64_t keys, settings.Get<int64_t>("attention.key_length", usual));
  ASSIGN_OR_RETURN(const int64_t values, settings.Get<int64_t>("attention.value_length", usual));
  if (keys < 1 || values != keys) {
    return absl::UnimplementedError(
        absl::StrFormat("heads with keys of %d and values of %d are not supported", keys, values));
  }
  config["head_dim"] = keys;
  config.emplace("num_key_value_heads", heads);
  return absl::OkStatus();
}

absl::Status AddGgufWindows(GgufSettings& settings, Json& config, int64_t period, bool full_first) {
  // It is a period, or says of each layer whether it has the window.
  constexpr std::string_view kPattern = "attention.sliding_window_pattern";
  ASSIGN_OR_RETURN(const std::vector<int64_t> pattern, settings.GetEach(kPattern, period));
  const bool is_list = settings.IsList(kPattern);
  const bool has_window = config.contains("sliding_window");
  for (int64_t layer = 0; layer < settings.layers(); ++layer) {
    const int64_t item = pattern[layer];
    const bool slides =
        is_list ? item != 0 : item <= 0 || (full_first ? layer : layer + 1) % item != 0;
    config["layer_types"].push_back(slides && has_window ? "sliding_attention" : "full_attention");
  }
  return absl::OkStatus();
}

absl::Status AddGgufRecurrentLayers(GgufSettings& settings, Json& config, std::string_view type) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> heads, settings.GetEach("attention.head_count_kv"));
  config.emplace("layer_types", std::vector<std::string>(heads.size(), "full_attention"));
  for (size_t layer = 0; layer < heads.size(); ++layer) {
    if (heads[layer] == 0) config["layer_types"][layer] = type;
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ReadGgufStateHeadSize(GgufSettings& settings) {
  ASSIGN_OR_RETURN(const int64_t width, settings.GetSize("ssm.inner_size"));
  ASSIGN_OR_RETURN(const int64_t heads, settings.GetSize("ssm.time_step_rank"));
  if (width % heads == 0) return width / heads;
  return Invalid("\"%s\" must be a multiple of the %d heads, but is %d",
                 settings.FullKey("ssm.inner_size"), heads, width);
}

absl::StatusOr<GgufFusedTensor::Parts> SplitGgufQkv(const GgufFusedTensor& fused) {
  const int64_t head_size = SizeInLayer(fused, "head_dim");
  const int64_t kv_heads = SizeInLayer(fused, "num_key_value_heads");
  if (kv_heads < 1 || kv_heads > fused.rows / head_size / 3) {
    return Invalid("its %d rows cannot hold q, k and v for %d KV heads of %d", fused.rows, kv_heads,
                   head_size);
  }
  const int64_t kv_rows = kv_heads * head_size;
  return GgufFusedTensor::Parts{
      {"attn_q", fused.rows - 2 * kv_rows}, {"attn_k", kv_rows}, {"attn_v", kv_rows}};
}

}  // namespace bitsift::checkpoint
