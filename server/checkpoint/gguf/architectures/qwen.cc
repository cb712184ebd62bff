// Qwen2 and Qwen3, and their successors, which have Gated DeltaNet in most layers.

#include <nlohmann/json.hpp>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

void AddQwenExperts(GgufArchitecture& qwen) {
  AddGgufExperts(qwen, "num_experts");
  qwen.sizes["expert_feed_forward_length"] = "moe_intermediate_size";
}

GgufArchitecture Qwen3Moe(std::string_view name) {
  GgufArchitecture qwen = GgufDecoder(name, "qwen3_moe");
  AddQwenExperts(qwen);
  qwen.flags = {{"expert_weights_norm", "norm_topk_prob"}};
  qwen.defaults = R"({"norm_topk_prob": true})";
  return qwen;
}

// For text, mRoPE's three positions are equal, so it is plain RoPE.
GgufArchitecture ForTextOnly(GgufArchitecture qwen) {
  qwen.ignored_keys = {"rope.dimension_sections", "n_deepstack_layers"};
  return qwen;
}

absl::Status AddDeltaNet(GgufSettings& settings, Json& config) {
  ASSIGN_OR_RETURN(config["linear_value_head_dim"], ReadGgufStateHeadSize(settings));
  // Older files have only the interval.
  constexpr std::string_view kInterval = "full_attention_interval";
  constexpr std::string_view kRecurrent = "attention.recurrent_layers";
  int64_t interval = 4;
  if (settings.Has(kInterval)) {
    ASSIGN_OR_RETURN(interval, settings.GetSize(kInterval));
  }
  ASSIGN_OR_RETURN(const std::vector<int64_t> listed, settings.GetEach(kRecurrent, 0));
  for (int64_t layer = 0; layer < settings.layers(); ++layer) {
    const bool is_recurrent =
        (settings.Has(kRecurrent) ? listed[layer] : (layer + 1) % interval) != 0;
    config["layer_types"].push_back(is_recurrent ? "linear_attention" : "full_attention");
  }
  return absl::OkStatus();
}

// DeltaNet's one matrix for q, k and v has the same name as attention's fused one.
absl::StatusOr<GgufFusedTensor::Parts> SplitQkvOfAttention(const GgufFusedTensor& fused) {
  const Json& types = fused.config.at("layer_types");
  if (fused.layer == std::ssize(types) || types.at(fused.layer) == "full_attention")
    return SplitGgufQkv(fused);
  return GgufFusedTensor::Parts{{"ssm_qkv", fused.rows}};
}

absl::StatusOr<GgufFusedTensor::Parts> SplitDeltaQkvAndGate(const GgufFusedTensor& fused) {
  const int64_t gates = fused.config.at("linear_num_value_heads").get<int64_t>() *
                        fused.config.at("linear_value_head_dim").get<int64_t>();
  return GgufFusedTensor::Parts{{"ssm_qkv", fused.rows - gates}, {"attn_gate", gates}};
}

absl::StatusOr<GgufFusedTensor::Parts> SplitBetaAlpha(const GgufFusedTensor& fused) {
  return GgufFusedTensor::Parts{{"ssm_beta", fused.rows / 2}, {"ssm_alpha", fused.rows / 2}};
}

GgufArchitecture WithDeltaNet(std::string_view name, std::string_view model_type) {
  using enum GgufSpecialTensor::Form;
  GgufArchitecture qwen = GgufDecoder(name, model_type);
  qwen.sizes.insert({{"ssm.conv_kernel", "linear_conv_kernel_dim"},
                     {"ssm.state_size", "linear_key_head_dim"},
                     {"ssm.group_count", "linear_num_key_heads"},
                     {"ssm.time_step_rank", "linear_num_value_heads"}});
  qwen.steps.push_back(AddDeltaNet);
  qwen.layer_modules.insert({{"ssm_qkv", "linear_attn.in_proj_qkv"},
                             {"attn_gate", "linear_attn.in_proj_z"},
                             {"ssm_out", "linear_attn.out_proj"}});
  qwen.fused_modules["attn_qkv"] = SplitQkvOfAttention;
  qwen.special_tensors = {{"ssm_conv1d.weight", {"linear_attn.conv1d.weight", kConvolution}},
                          {"ssm_a", {"linear_attn.A_log", kNegatedExp}},
                          {"ssm_dt.bias", {"linear_attn.dt_bias"}},
                          {"ssm_norm.weight", {"linear_attn.norm.weight"}}};
  qwen.mtp_prefix = "mtp.";
  qwen.mtp_modules = {
      {"nextn.embed_tokens", "embed_tokens"}, {"nextn.enorm", "pre_fc_norm_embedding"},
      {"nextn.hnorm", "pre_fc_norm_hidden"},  {"nextn.eh_proj", "fc"},
      {"nextn.shared_head_norm", "norm"},     {"nextn.shared_head_head", "lm_head"}};
  qwen.adds_one_to_norms = true;
  return qwen;
}

// Every layer has experts, so the file need not give an MLP's size.
GgufArchitecture WithSharedExpert(GgufArchitecture qwen) {
  AddQwenExperts(qwen);
  qwen.sizes["expert_shared_feed_forward_length"] = "shared_expert_intermediate_size";
  qwen.optional_sizes.insert(qwen.sizes.extract("feed_forward_length"));
  qwen.layer_modules.insert(kGgufSharedExpert.begin(), kGgufSharedExpert.end());
  qwen.special_tensors["ffn_gate_inp_shexp.weight"] = {"mlp.shared_expert_gate.weight",
                                                       GgufSpecialTensor::Form::kMatrix};
  return qwen;
}

GgufArchitecture Qwen3Next() {
  GgufArchitecture qwen = WithSharedExpert(WithDeltaNet("qwen3next", "qwen3_next"));
  qwen.defaults = R"({"norm_topk_prob": true})";
  // Only older files have the first.
  qwen.layer_modules.insert(
      {{"ssm_in", "linear_attn.in_proj_qkvz"}, {"ssm_ba", "linear_attn.in_proj_ba"}});
  return qwen;
}

// The converter reorders the value heads. They stay so, as quantized columns cannot be moved.
GgufArchitecture Qwen35(std::string_view name, std::string_view model_type) {
  GgufArchitecture qwen = ForTextOnly(WithDeltaNet(name, model_type));
  qwen.defaults = R"({"linear_value_heads_tiled": true})";
  qwen.layer_modules.insert(
      {{"ssm_beta", "linear_attn.in_proj_b"}, {"ssm_alpha", "linear_attn.in_proj_a"}});
  qwen.fused_modules.insert(
      {{"attn_qkv_gate", SplitDeltaQkvAndGate}, {"ssm_beta_alpha", SplitBetaAlpha}});
  return qwen;
}

}  // namespace

std::vector<GgufArchitecture> QwenArchitectures() {
  return {GgufDecoder("qwen2", "qwen2"),
          GgufDecoder("qwen3", "qwen3"),
          Qwen3Moe("qwen3moe"),
          ForTextOnly(GgufDecoder("qwen2vl", "qwen2")),
          ForTextOnly(GgufDecoder("qwen3vl", "qwen3")),
          ForTextOnly(Qwen3Moe("qwen3vlmoe")),
          Qwen3Next(),
          Qwen35("qwen35", "qwen3_5_text"),
          WithSharedExpert(Qwen35("qwen35moe", "qwen3_5_moe_text"))};
}

}  // namespace bitsift::checkpoint
