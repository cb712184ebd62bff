// LFM2 and LFM3. A layer with no KV heads has a short convolution.

#include <nlohmann/json.hpp>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

absl::Status AddConvolutions(GgufSettings& settings, Json& config) {
  return AddGgufRecurrentLayers(settings, config, "conv");
}

GgufArchitecture Lfm(std::string_view name, std::string_view model_type) {
  GgufArchitecture lfm = GgufDecoder(name, model_type);
  lfm.sizes["shortconv.l_cache"] = "conv_L_cache";
  lfm.numbers = {{"attention.layer_norm_rms_epsilon", "norm_eps"}};
  lfm.steps.push_back(AddConvolutions);
  // LFM2's files have the final norm under the first name.
  lfm.modules["token_embd_norm"] = lfm.modules["output_norm"] = "model.embedding_norm";
  lfm.layer_modules = {{"attn_norm", "operator_norm"},
                       {"attn_q", "self_attn.q_proj"},
                       {"attn_k", "self_attn.k_proj"},
                       {"attn_v", "self_attn.v_proj"},
                       {"shortconv.in_proj", "conv.in_proj"},
                       {"shortconv.out_proj", "conv.out_proj"},
                       {"ffn_norm", "ffn_norm"},
                       {"ffn_gate", "feed_forward.w1"},
                       {"ffn_up", "feed_forward.w3"},
                       {"ffn_down", "feed_forward.w2"}};
  lfm.special_tensors["shortconv.conv.weight"] = {"conv.conv.weight",
                                                  GgufSpecialTensor::Form::kConvolution};
  return lfm;
}

GgufArchitecture Lfm2(std::string_view name, std::string_view model_type) {
  GgufArchitecture lfm = Lfm(name, model_type);
  lfm.defaults = R"({"block_auto_adjust_ff_dim": false})";
  lfm.layer_modules.insert({{"attn_q_norm", "self_attn.q_layernorm"},
                            {"attn_k_norm", "self_attn.k_layernorm"},
                            {"attn_output", "self_attn.out_proj"}});
  return lfm;
}

GgufArchitecture Lfm2Moe() {
  GgufArchitecture lfm = Lfm2("lfm2moe", "lfm2_moe");
  AddGgufExperts(lfm, "num_experts");
  lfm.sizes["expert_feed_forward_length"] = "moe_intermediate_size";
  lfm.optional_sizes["leading_dense_block_count"] = "num_dense_layers";
  lfm.tensor_flags["exp_probs_b.bias"] = "use_expert_bias";
  lfm.defaults = R"({"num_dense_layers": 0})";
  lfm.fixed = {{"expert_gating_func", kGgufSigmoid}};
  lfm.layer_modules["ffn_gate_inp"] = "feed_forward.gate";
  lfm.stacked_modules = {{"ffn_gate_exps", "feed_forward.experts.%d.w1"},
                         {"ffn_up_exps", "feed_forward.experts.%d.w3"},
                         {"ffn_down_exps", "feed_forward.experts.%d.w2"}};
  lfm.special_tensors["exp_probs_b.bias"] = {"feed_forward.expert_bias"};
  return lfm;
}

absl::Status AddLfm3Windows(GgufSettings& settings, Json& config) {
  constexpr std::string_view kPattern = "attention.sliding_window_pattern";
  if (!settings.IsList(kPattern))
    return Invalid("\"%s\" must be a list", settings.FullKey(kPattern));
  return AddGgufWindows(settings, config, 0);
}

GgufArchitecture Lfm3() {
  GgufArchitecture lfm = Lfm("lfm3", "lfm3");
  lfm.sizes["attention.sliding_window"] = "sliding_window";
  lfm.tensor_flags.insert({{"post_attention_norm.weight", "use_sandwich_norm"},
                           {"attn_gate.weight", "use_attention_gate"}});
  lfm.steps = {AddGgufHeads, AddGgufRopeByLayerType, AddLfm3Windows, AddConvolutions};
  lfm.layer_modules.insert({{"attn_q_norm", "self_attn.q_norm"},
                            {"attn_k_norm", "self_attn.k_norm"},
                            {"attn_gate", "self_attn.gate_proj"},
                            {"attn_output", "self_attn.o_proj"},
                            {"post_attention_norm", "post_operator_norm"},
                            {"post_ffw_norm", "post_ffn_norm"}});
  return lfm;
}

}  // namespace

std::vector<GgufArchitecture> LfmArchitectures() {
  return {Lfm2("lfm2", "lfm2"), Lfm2Moe(), Lfm3()};
}

}  // namespace bitsift::checkpoint
