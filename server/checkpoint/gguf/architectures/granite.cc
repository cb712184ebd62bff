// Granite. In Granite 4, a layer with no KV heads has Mamba-2.

#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

// In Granite's files, this key says whether attention has RoPE.
constexpr std::string_view kGraniteRope = "rope.scaling.finetuned";

GgufArchitecture Granite(std::string_view name, std::string_view model_type) {
  GgufArchitecture granite = GgufDecoder(name, model_type);
  granite.numbers.insert({{"embedding_scale", "embedding_multiplier"},
                          {"attention.scale", "attention_multiplier"},
                          {"residual_scale", "residual_multiplier"},
                          {"logit_scale", "logits_scaling"}});
  granite.permutes_qk = true;
  return granite;
}

// A Granite 4 that has no Mamba layer still has their keys, and calls its MLP a shared expert.
GgufArchitecture DenseGranite() {
  GgufArchitecture granite = Granite("granite", "granite");
  granite.fixed = {{kGraniteRope, 1}};
  granite.ignored_keys = {"ssm.conv_kernel",    "ssm.state_size",
                          "ssm.group_count",    "ssm.inner_size",
                          "ssm.time_step_rank", "expert_shared_feed_forward_length",
                          "deepstack_mapping"};
  return granite;
}

GgufArchitecture GraniteMoe() {
  GgufArchitecture granite = Granite("granitemoe", "granitemoe");
  AddGgufExperts(granite, "num_local_experts");
  granite.layer_modules["ffn_gate_inp"] = "block_sparse_moe.router.layer";
  granite.stacked_modules = {{"ffn_gate_exps", "block_sparse_moe.input_linear"},
                             {"ffn_up_exps", "block_sparse_moe.input_linear"},
                             {"ffn_down_exps", "block_sparse_moe.output_linear"}};
  return granite;
}

absl::Status AddGraniteMamba(GgufSettings& settings, Json& config) {
  ASSIGN_OR_RETURN(config["mamba_d_head"], ReadGgufStateHeadSize(settings));
  ASSIGN_OR_RETURN(const bool has_rope, settings.Get<bool>(kGraniteRope, true));
  config["position_embedding_type"] = has_rope ? "rope" : "nope";
  config.emplace("shared_intermediate_size", config["intermediate_size"].get<int64_t>());
  config.emplace("attention_multiplier", 1 / std::sqrt(config["head_dim"].get<double>()));
  return AddGgufRecurrentLayers(settings, config, "linear_attention");
}

// The converter takes gate and up apart, and they stay so, as they may differ in type.
GgufArchitecture GraniteHybrid() {
  using enum GgufSpecialTensor::Form;
  GgufArchitecture granite = Granite("granitehybrid", "granitemoehybrid");
  granite.sizes.insert({{"ssm.conv_kernel", "mamba_d_conv"},
                        {"ssm.state_size", "mamba_d_state"},
                        {"ssm.group_count", "mamba_n_groups"},
                        {"ssm.time_step_rank", "mamba_n_heads"}});
  granite.optional_sizes.insert(
      {{"expert_count", "num_local_experts"},
       {"expert_used_count", "num_experts_per_tok"},
       {"expert_shared_feed_forward_length", "shared_intermediate_size"}});
  granite.tensor_flags["ssm_conv1d.bias"] = "mamba_conv_bias";
  granite.defaults = R"({"num_local_experts": 0, "shared_mlp_unfused": true})";
  granite.steps.push_back(AddGraniteMamba);
  GgufNameMap& modules = granite.layer_modules;
  modules["ffn_gate"] = modules["ffn_gate_shexp"] = "shared_mlp.gate_proj";
  modules["ffn_up"] = modules["ffn_up_shexp"] = "shared_mlp.up_proj";
  modules["ffn_down"] = modules["ffn_down_shexp"] = "shared_mlp.output_linear";
  modules.insert({{"ffn_gate_inp", "block_sparse_moe.router.layer"},
                  {"ssm_in", "mamba.in_proj"},
                  {"ssm_conv1d", "mamba.conv1d"},
                  {"ssm_out", "mamba.out_proj"}});
  granite.stacked_modules = {{"ffn_gate_exps", "block_sparse_moe.%d.gate_proj"},
                             {"ffn_up_exps", "block_sparse_moe.%d.up_proj"},
                             {"ffn_down_exps", "block_sparse_moe.%d.down_proj"}};
  granite.special_tensors = {{"ssm_conv1d.weight", {"mamba.conv1d.weight", kConvolution}},
                             {"ssm_a", {"mamba.A_log", kNegatedExp}},
                             {"ssm_d", {"mamba.D"}},
                             {"ssm_dt.bias", {"mamba.dt_bias"}},
                             {"ssm_norm.weight", {"mamba.norm.weight"}}};
  return granite;
}

}  // namespace

std::vector<GgufArchitecture> GraniteArchitectures() {
  return {DenseGranite(), GraniteMoe(), GraniteHybrid()};
}

}  // namespace bitsift::checkpoint
