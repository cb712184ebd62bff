// Nemotron-H and Nemotron 3, whose layers have one block each.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

// A layer that has neither an MLP's size nor KV heads is Mamba-2.
absl::Status AddNemotronPattern(GgufSettings& settings, Json& config) {
  ASSIGN_OR_RETURN(config["mamba_head_dim"], ReadGgufStateHeadSize(settings));
  ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, settings.GetEach("feed_forward_length"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> heads, settings.GetEach("attention.head_count_kv"));
  const char feed_forward = config.contains("n_routed_experts") ? 'E' : '-';
  std::string pattern;
  for (int64_t layer = 0; layer < settings.layers(); ++layer)
    pattern += sizes[layer] != 0 ? feed_forward : heads[layer] != 0 ? '*' : 'M';
  config["hybrid_override_pattern"] = pattern;
  return absl::OkStatus();
}

GgufArchitecture Nemotron(std::string_view name) {
  using enum GgufSpecialTensor::Form;
  GgufArchitecture nemotron = GgufDecoder(name, "nemotron_h");
  nemotron.sizes.insert({{"ssm.conv_kernel", "conv_kernel"},
                         {"ssm.state_size", "ssm_state_size"},
                         {"ssm.group_count", "n_groups"},
                         {"ssm.time_step_rank", "mamba_num_heads"}});
  // Keys are copied in the order of their names, so the second wins, as in llama.cpp.
  nemotron.numbers = {{"attention.layer_norm_epsilon", "layer_norm_epsilon"},
                      {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon"}};
  nemotron.tensor_flags["ssm_conv1d.bias"] = "use_conv_bias";
  nemotron.steps = {AddGgufHeads, AddNemotronPattern};
  // Attention has no RoPE.
  nemotron.ignored_keys = {"rope.dimension_count", "rope.freq_base", "expert_shared_count"};
  nemotron.modules = {{"token_embd", "backbone.embeddings"},
                      {"output_norm", "backbone.norm_f"},
                      {"output", "lm_head"}};
  nemotron.layers = "backbone.layers";
  nemotron.layer_modules = {{"attn_norm", "norm"},           {"attn_q", "mixer.q_proj"},
                            {"attn_k", "mixer.k_proj"},      {"attn_v", "mixer.v_proj"},
                            {"attn_output", "mixer.o_proj"}, {"ffn_up", "mixer.up_proj"},
                            {"ffn_down", "mixer.down_proj"}, {"ssm_in", "mixer.in_proj"},
                            {"ssm_conv1d", "mixer.conv1d"},  {"ssm_out", "mixer.out_proj"}};
  nemotron.special_tensors = {{"ssm_conv1d.weight", {"mixer.conv1d.weight", kConvolution}},
                              {"ssm_a", {"mixer.A_log", kNegatedExp}},
                              {"ssm_d", {"mixer.D"}},
                              {"ssm_dt.bias", {"mixer.dt_bias"}},
                              {"ssm_norm.weight", {"mixer.norm.weight"}}};
  nemotron.permutes_qk = true;
  return nemotron;
}

GgufArchitecture NemotronMoe() {
  GgufArchitecture nemotron = Nemotron("nemotron_h_moe");
  nemotron.sizes.insert(
      {{"expert_count", "n_routed_experts"},
       {"expert_used_count", "num_experts_per_tok"},
       {"expert_feed_forward_length", "moe_intermediate_size"},
       {"expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"}});
  nemotron.optional_sizes.insert({{"expert_group_count", "n_group"},
                                  {"expert_group_used_count", "topk_group"},
                                  {"moe_latent_size", "moe_latent_size"}});
  nemotron.numbers["expert_weights_scale"] = "routed_scaling_factor";
  nemotron.flags = {{"expert_weights_norm", "norm_topk_prob"}};
  nemotron.defaults = R"({"norm_topk_prob": false})";
  nemotron.fixed = {{"expert_gating_func", kGgufSigmoid}};
  nemotron.layer_modules.insert({{"ffn_gate_inp", "mixer.gate"},
                                 {"ffn_up_shexp", "mixer.shared_experts.up_proj"},
                                 {"ffn_down_shexp", "mixer.shared_experts.down_proj"},
                                 {"ffn_latent_down", "mixer.fc1_latent_proj"},
                                 {"ffn_latent_up", "mixer.fc2_latent_proj"}});
  nemotron.stacked_modules = {{"ffn_up_exps", "mixer.experts.%d.up_proj"},
                              {"ffn_down_exps", "mixer.experts.%d.down_proj"}};
  nemotron.special_tensors["exp_probs_b.bias"] = {"mixer.gate.e_score_correction_bias"};
  return nemotron;
}

}  // namespace

std::vector<GgufArchitecture> NemotronArchitectures() {
  return {Nemotron("nemotron_h"), NemotronMoe()};
}

}  // namespace bitsift::checkpoint
