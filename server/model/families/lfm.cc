// LFM2 and LFM3: a short convolution in place of attention in most layers.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/quant/quant_matrix.h"
#include "server/model/families/config/recurrent_config.h"
#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder Lfm(const Json& config) {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 8;
  keys.context.fallback = 128000;
  keys.norm_epsilon = {"norm_eps", 1e-5};
  keys.activation.key = {};
  keys.tied_head.fallback = true;
  if (config.contains("tie_embedding")) keys.tied_head.key = "tie_embedding";
  keys.qkv_bias = keys.attention_output_bias = keys.mlp_bias = {};
  keys.rope.base.fallback = 1e6;
  keys.window.has_recurrent_layers = true;
  decoder.model.head.names.norm = "embedding_norm";
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  decoder.attention.names.norm = "operator_norm";
  decoder.mlp.names = {.norm = "ffn_norm",
                       .input = {"feed_forward.w1", "feed_forward.w3"},
                       .output = "feed_forward.w2",
                       .output_norm = "post_ffn_norm"};
  return decoder;
}

Decoder Lfm2(const Json& config) {
  Decoder decoder = Lfm(config);
  decoder.attention.names.query_norm = "self_attn.q_layernorm";
  decoder.attention.names.key_norm = "self_attn.k_layernorm";
  decoder.attention.names.output = "self_attn.out_proj";
  return decoder;
}

absl::StatusOr<ModelSpec> ReadWithConvolutions(const Json& config, const Decoder& decoder,
                                               int usual_taps) {
  const Json* attending = FindMember(config, "full_attn_idxs");
  if (FindMember(config, "layer_types") == nullptr &&
      !(attending != nullptr && attending->is_array()))
    return Invalid(R"(either "layer_types" or "full_attn_idxs" must be a list)");
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, decoder));
  ShortConvSpec conv{.names = {.norm = "operator_norm",
                               .input = "conv.in_proj",
                               .convolution = "conv.conv",
                               .output = "conv.out_proj",
                               .output_norm = "post_operator_norm"}};
  ASSIGN_OR_RETURN(conv.shape.channels,
                   GetMultiple(config, decoder.keys.hidden_size, kHeadSizeQuantum, kMaxWidth));
  ASSIGN_OR_RETURN(conv.shape.taps, ReadTaps(config, {"conv_L_cache", usual_taps}));
  ASSIGN_OR_RETURN(conv.bias, GetMember<bool>(config, "conv_bias", false));
  const auto is_unlisted = [&](int layer) {
    return std::find(attending->begin(), attending->end(), layer) == attending->end();
  };
  RETURN_IF_ERROR(AddRecurrentBlocks(config, conv, is_unlisted, model));
  return model;
}

// The config's size is that of an MLP with no gate, from which the real one is derived.
absl::StatusOr<int> AdjustedMlpSize(const Json& config, int size) {
  ASSIGN_OR_RETURN(const bool adjusts, GetMember<bool>(config, "block_auto_adjust_ff_dim", true));
  if (!adjusts) return size;
  ASSIGN_OR_RETURN(const double factor,
                   GetUnlessOff(config, Setting<double>{"block_ffn_dim_multiplier", 1}));
  ASSIGN_OR_RETURN(const int quantum, GetSize(config, {"block_multiple_of", 256}, kMaxWidth));
  int64_t adjusted = 2 * size / 3;
  if (factor > 0)
    adjusted = RoundUp(static_cast<int64_t>(factor * static_cast<double>(adjusted)), quantum);
  if (adjusted >= 1 && adjusted <= kMaxWidth) return adjusted;
  return Invalid("the MLP's adjusted size must be from 1 to %d, but is %d", kMaxWidth, adjusted);
}

absl::StatusOr<ModelSpec> ReadLfm2(const Json& config) {
  Decoder decoder = Lfm2(config);
  decoder.keys.mlp_size.fallback = 12288;
  if (config.contains("block_ff_dim")) decoder.keys.mlp_size.key = "block_ff_dim";
  ASSIGN_OR_RETURN(ModelSpec model, ReadWithConvolutions(config, decoder, 3));
  for (MlpSpec* mlp : BlocksOf<MlpSpec>(model)) {
    ASSIGN_OR_RETURN(mlp->size, AdjustedMlpSize(config, mlp->size));
  }
  model.prunable.adjusts_mlp_size = "block_auto_adjust_ff_dim";
  return model;
}

absl::StatusOr<ModelSpec> ReadLfm2Moe(const Json& config) {
  Decoder decoder = Lfm2(config);
  decoder.keys.mlp_size.fallback = 7168;
  decoder.keys.experts = {.count = 32,
                          .choices = {"num_experts_per_tok", 4},
                          .size = {"moe_intermediate_size", 1792},
                          .renormalize = {"norm_topk_prob", true},
                          .scale = {"routed_scaling_factor", 1},
                          .first_layer = {"num_dense_layers", 2}};
  MixtureSpec& mixture = decoder.mixture;
  mixture.scoring = Scoring::kSigmoid;
  ASSIGN_OR_RETURN(mixture.selection_bias, GetMember<bool>(config, "use_expert_bias", true));
  mixture.names = {.norm = "ffn_norm",
                   .router = "feed_forward.gate",
                   .experts = "feed_forward.experts",
                   .input = {"w1", "w3"},
                   .output = "w2",
                   .selection_bias = "feed_forward.expert_bias"};
  return ReadWithConvolutions(config, decoder, 3);
}

absl::StatusOr<ModelSpec> ReadLfm3(const Json& config) {
  Decoder decoder = Lfm(config);
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 4;
  keys.head_size.fallback = 128;
  keys.mlp_size.fallback = 7680;
  keys.unsupported = {"attention_bias"};
  keys.window.size = {"sliding_window", 256};
  keys.rope.window_base = {"rope_theta", 1e6};
  keys.rope.defaults = R"({"sliding_attention": {"rope_theta": 1e4},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5}})";
  ASSIGN_OR_RETURN(const bool sandwich, GetMember<bool>(config, "use_sandwich_norm", true));
  ASSIGN_OR_RETURN(const bool gated, GetMember<bool>(config, "use_attention_gate", true));
  if (sandwich) decoder.wiring = Wiring::kSandwich;
  if (gated) decoder.attention.gate = AttentionSpec::Gate::kEachHead;
  decoder.attention.names.gate = "self_attn.gate_proj";
  decoder.attention.names.output_norm = "post_operator_norm";
  if (FindMember(config, "layer_types") != nullptr) return ReadWithConvolutions(config, decoder, 7);
  ASSIGN_OR_RETURN(const int layers, GetSize(config, keys.layers, kMaxLayers));
  Json typed = config;
  for (int layer = 0; layer < layers; ++layer) {
    typed["layer_types"].push_back(layer % 4 == 2                ? "full_attention"
                                   : layer % 4 == 0 && layer > 0 ? "sliding_attention"
                                                                 : "conv");
  }
  return ReadWithConvolutions(typed, decoder, 7);
}

}  // namespace

std::vector<Family> LfmFamilies() {
  return {{"lfm2", ReadLfm2}, {"lfm2_moe", ReadLfm2Moe}, {"lfm3", ReadLfm3}};
}

}  // namespace bitsift::model
