// DeepSeek V3, and the architectures that have taken over its routing or its latent attention.

#include <nlohmann/json.hpp>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

GgufArchitecture SigmoidMixture(std::string_view name, std::string_view model_type) {
  GgufArchitecture mixture = GgufDecoder(name, model_type);
  AddGgufExperts(mixture, "n_routed_experts");
  mixture.sizes["expert_feed_forward_length"] = "moe_intermediate_size";
  mixture.optional_sizes.insert({{"expert_group_count", "n_group"},
                                 {"expert_group_used_count", "topk_group"},
                                 {"expert_shared_count", "n_shared_experts"},
                                 {"leading_dense_block_count", "first_k_dense_replace"}});
  mixture.numbers["expert_weights_scale"] = "routed_scaling_factor";
  mixture.flags = {{"expert_weights_norm", "norm_topk_prob"}};
  mixture.defaults = R"({"n_group": 1, "topk_group": 1, "n_shared_experts": 0,
      "first_k_dense_replace": 0, "routed_scaling_factor": 1, "norm_topk_prob": false,
      "num_nextn_predict_layers": 0})";
  mixture.fixed = {{"expert_gating_func", kGgufSigmoid}};
  mixture.layer_modules.insert(kGgufSharedExperts.begin(), kGgufSharedExperts.end());
  mixture.special_tensors["exp_probs_b.bias"] = {"mlp.gate.e_score_correction_bias"};
  mixture.mtp_modules = {{"nextn.embed_tokens", "embed_tokens"},
                         {"nextn.enorm", "enorm"},
                         {"nextn.hnorm", "hnorm"},
                         {"nextn.eh_proj", "eh_proj"},
                         {"nextn.shared_head_norm", "shared_head.norm"},
                         {"nextn.shared_head_head", "shared_head.head"}};
  return mixture;
}

GgufArchitecture Glm4Moe() {
  GgufArchitecture glm = SigmoidMixture("glm4moe", "glm4_moe");
  glm.tensor_flags = {{"attn_q.bias", "attention_bias"},
                      {"attn_qkv.bias", "attention_bias"},
                      {"attn_q_norm.weight", "use_qk_norm"}};
  return glm;
}

GgufArchitecture MiniMaxM2() {
  GgufArchitecture minimax = GgufDecoder("minimax-m2", "minimax_m2");
  AddGgufExperts(minimax, "num_local_experts");
  UseMixtralNames(minimax);
  minimax.fixed = {{"expert_gating_func", kGgufSigmoid}};
  minimax.ignored_keys = {"expert_feed_forward_length"};
  minimax.special_tensors["exp_probs_b.bias"] = {"block_sparse_moe.e_score_correction_bias"};
  return minimax;
}

absl::Status AddLagunaLayers(GgufSettings& settings, Json& config) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> heads, settings.GetEach("attention.head_count"));
  config["num_attention_heads"] = heads[0];
  config["num_attention_heads_per_layer"] = heads;
  const Gguf::Tensor* gate = settings.FindTensor(0, "attn_gate.weight");
  config["gating"] = gate == nullptr || gate->shape[0] == heads[0] ? "per-head" : "per-element";
  ASSIGN_OR_RETURN(const int64_t dense, settings.Get<int64_t>("leading_dense_block_count"));
  for (int64_t layer = 0; layer < settings.layers(); ++layer)
    config["mlp_layer_types"].push_back(layer < dense ? "dense" : "sparse");
  return AddGgufWindows(settings, config, 4, /*full_first=*/true);
}

// Published files have a "yarn_attn_factor" of 1 for models whose mscale is the usual one.
absl::Status TakeOneAsUsualMscale(GgufSettings& /*settings*/, Json& config) {
  Json& full = config["rope_parameters"]["full_attention"];
  if (full["rope_type"] == "yarn" && full.value("attention_factor", 0.0) == 1)
    full.erase("attention_factor");
  return absl::OkStatus();
}

GgufArchitecture Laguna() {
  GgufArchitecture laguna = GgufDecoder("laguna", "laguna");
  AddGgufExperts(laguna, "num_experts");
  laguna.sizes.erase("attention.head_count");
  laguna.sizes.insert({{"expert_feed_forward_length", "moe_intermediate_size"},
                       {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"}});
  laguna.optional_sizes["attention.sliding_window"] = "sliding_window";
  laguna.numbers["expert_weights_scale"] = "moe_routed_scaling_factor";
  laguna.steps = {AddGgufHeads, AddGgufRopeByLayerType, TakeOneAsUsualMscale, AddLagunaLayers};
  laguna.fixed = {
      {"expert_gating_func", kGgufSigmoid}, {"expert_weights_norm", 1}, {"expert_shared_count", 1}};
  laguna.layer_modules["attn_gate"] = "self_attn.g_proj";
  laguna.layer_modules.insert(kGgufSharedExpert.begin(), kGgufSharedExpert.end());
  laguna.special_tensors["exp_probs_b.bias"] = {"mlp.experts.e_score_correction_bias"};
  return laguna;
}

// The plain keys describe the latent. In older files, which lack the others, they describe a head.
absl::Status AddLatentHeads(GgufSettings& settings, Json& config) {
  const bool is_old = !settings.Has("attention.key_length_mla");
  ASSIGN_OR_RETURN(const int64_t key_size,
                   settings.GetSize(is_old ? "attention.key_length" : "attention.key_length_mla"));
  ASSIGN_OR_RETURN(config["v_head_dim"], settings.GetSize(is_old ? "attention.value_length"
                                                                 : "attention.value_length_mla"));
  ASSIGN_OR_RETURN(const int64_t rotary_size, settings.GetSize("rope.dimension_count"));
  config["qk_rope_head_dim"] = rotary_size;
  config["qk_nope_head_dim"] = key_size - rotary_size;
  config["num_key_value_heads"] = config["num_attention_heads"].get<int64_t>();
  config.emplace("q_lora_rank", nullptr);

  config["head_dim"] = rotary_size;
  config["rope_scaling"] = {{"rope_type", "default"}};
  RETURN_IF_ERROR(AddGgufRope(settings, config));
  config.erase("head_dim");
  config.erase("partial_rotary_factor");
  Json& scaling = config["rope_scaling"];
  if (scaling["rope_type"] != "yarn") return absl::OkStatus();
  // The key is a tenth of "mscale_all_dim". The file lacks "mscale", which published models give
  // the same value.
  ASSIGN_OR_RETURN(const double tenth, settings.Get<double>("rope.scaling.yarn_log_multiplier", 0));
  scaling["mscale"] = tenth / 0.1F;
  scaling["mscale_all_dim"] = tenth / 0.1F;
  return absl::OkStatus();
}

// Mistral's models route by softmax. The first files of GLM-4.7-Flash do not say sigmoid, but only
// that goes with a selection bias.
absl::Status ChooseLatentType(GgufSettings& settings, Json& config) {
  constexpr std::string_view kScoring = "expert_gating_func";
  const bool has_bias = settings.AnyLayerHas("exp_probs_b.bias");
  ASSIGN_OR_RETURN(const int64_t scoring,
                   settings.Get<int64_t>(kScoring, has_bias ? kGgufSigmoid : kGgufSoftmax));
  if (scoring == kGgufSigmoid) {
    config["model_type"] = "deepseek_v3";
    return absl::OkStatus();
  }
  if (scoring != kGgufSoftmax) return settings.Refuse(kScoring, "expected softmax or sigmoid");
  config["model_type"] = "mistral4";
  // DeepSeek V2 chooses groups by another rule than Mistral's.
  if (config["topk_group"] != config["n_group"] && !settings.file().tensors.empty())
    return settings.Refuse("expert_group_used_count", "groups of experts need sigmoid routing");
  if (!settings.Has("attention.temperature_scale")) return absl::OkStatus();
  return AddGgufQueryScaling(settings, config);
}

GgufArchitecture WithLatents(std::string_view name) {
  GgufArchitecture latent = SigmoidMixture(name, "");
  latent.sizes["attention.kv_lora_rank"] = "kv_lora_rank";
  latent.optional_sizes["attention.q_lora_rank"] = "q_lora_rank";
  latent.steps = {AddLatentHeads, ChooseLatentType};
  latent.ignored_keys = {"attention.key_length", "attention.value_length"};
  // Only older files have the last.
  latent.layer_modules.insert({{"attn_q_a", "self_attn.q_a_proj"},
                               {"attn_q_a_norm", "self_attn.q_a_layernorm"},
                               {"attn_q_b", "self_attn.q_b_proj"},
                               {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
                               {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
                               {"attn_kv_b", "self_attn.kv_b_proj"}});
  latent.stacked_modules.insert(
      {{"attn_k_b", "self_attn.k_b_proj"}, {"attn_v_b", "self_attn.v_b_proj"}});
  latent.fused_modules.erase("attn_qkv");
  return latent;
}

// The converter leaves out the strength of the scaling of queries.
absl::Status AssumeMistralQueryScaling(GgufSettings& settings, Json& config) {
  config["rope_scaling"].emplace("llama_4_scaling_beta", 0.1);
  return AddGgufQueryScaling(settings, config);
}

GgufArchitecture Mistral4() {
  GgufArchitecture mistral = WithLatents("mistral4");
  mistral.steps.push_back(AssumeMistralQueryScaling);
  return mistral;
}

}  // namespace

std::vector<GgufArchitecture> DeepSeekArchitectures() {
  return {Glm4Moe(), MiniMaxM2(), Laguna(), WithLatents("deepseek2"), Mistral4()};
}

}  // namespace bitsift::checkpoint
