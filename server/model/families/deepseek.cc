// DeepSeek V3, and the families that have taken over its routing, by sigmoid with a selection bias,
// or its latent attention.

#include <cmath>
#include <nlohmann/json.hpp>

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder SigmoidMixture() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.mlp_bias = {};
  keys.expected = R"({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1})";
  keys.draft_layers = {"num_nextn_predict_layers", 1};
  keys.experts = {.count = 256,
                  .choices = {"num_experts_per_tok", 8},
                  .size = {"moe_intermediate_size", 2048},
                  .renormalize = {"norm_topk_prob", true},
                  .scale = {"routed_scaling_factor", 1},
                  .groups = {"n_group", 1},
                  .chosen_groups = {"topk_group", 1},
                  .shared_count = {"n_shared_experts", 1},
                  .first_layer = {"first_k_dense_replace", 1}};
  decoder.mixture.scoring = Scoring::kSigmoid;
  decoder.mixture.selection_bias = true;
  decoder.mixture.shared = {.names = kSharedExperts};
  decoder.mixture.names.selection_bias = "mlp.gate.e_score_correction_bias";
  return decoder;
}

Decoder WithMtpHead(Decoder decoder) {
  decoder.model.mtp = {.join = {"enorm", "hnorm", "eh_proj"},
                       .head = {.norm = "shared_head.norm", .output = "shared_head.head"}};
  return decoder;
}

absl::StatusOr<ModelSpec> ReadGlm4Moe(const Json& config) {
  Decoder decoder = WithMtpHead(SigmoidMixture());
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 8;
  keys.mlp_size.fallback = 10944;
  keys.context.fallback = 131072;
  keys.norm_epsilon.fallback = 1e-5;
  keys.attention_output_bias = {};
  keys.rope.share = {"partial_rotary_factor", 0.5};
  keys.experts.count = 128;
  keys.experts.size.fallback = 1408;
  ASSIGN_OR_RETURN(const bool has_norms, GetMember<bool>(config, "use_qk_norm", false));
  if (has_norms) decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  return ReadDecoder(config, decoder);
}

absl::StatusOr<ModelSpec> ReadMiniMaxM2(const Json& config) {
  Decoder decoder = SigmoidMixture();
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 8;
  keys.head_size.fallback = 128;
  keys.context.fallback = 196608;
  keys.qkv_bias = keys.attention_output_bias = {};
  keys.unsupported = {"sliding_window"};
  keys.expected = R"({"scoring_func": "sigmoid", "use_routing_bias": true, "use_qk_norm": true,
      "qk_norm_type": "per_layer", "shared_intermediate_size": 0})";
  keys.rope.base.fallback = 5e6;
  keys.experts = {256, {"num_experts_per_tok", 8}, {"intermediate_size", 1536}};
  ASSIGN_OR_RETURN(const int size, GetSize(config, keys.head_size, kMaxWidth));
  ASSIGN_OR_RETURN(const int turning, GetSize(config, {"rotary_dim", size}, size));
  keys.rope.share = {"partial_rotary_factor", 1.0 * turning / size};
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kAllHeads;
  decoder.mixture.names = {.norm = decoder.mlp.names.norm,
                           .router = "block_sparse_moe.gate",
                           .experts = "block_sparse_moe.experts",
                           .input = {"w1", "w3"},
                           .output = "w2",
                           .selection_bias = "block_sparse_moe.e_score_correction_bias"};
  return ReadDecoder(config, decoder);
}

Decoder Laguna() {
  Decoder decoder = SigmoidMixture();
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 8;
  keys.head_size.fallback = 128;
  keys.mlp_size.fallback = 8192;
  keys.context.fallback = 131072;
  keys.qkv_bias = keys.attention_output_bias = {};
  keys.unsupported = {"attention_bias", "moe_apply_router_weight_on_input",
                      "swa_attention_sink_enabled", "swa_rope_parameters"};
  keys.expected = R"({"norm_topk_prob": true})";
  keys.window = {.size = {"sliding_window", 512}, .first_layer = {.fallback = kMaxLayers}};
  keys.rope.window_base = keys.rope.base;
  keys.rope.share.key = "partial_rotary_factor";
  keys.rope.defaults = R"({"sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1},
      "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5}})";
  keys.experts = {.count = 256,
                  .choices = {"num_experts_per_tok", 8},
                  .size = {"moe_intermediate_size", 512},
                  .scale = {"moe_routed_scaling_factor", 1},
                  .shared_size = {"shared_expert_intermediate_size", 512},
                  .first_layer = {.fallback = 1},
                  .layer_types = "mlp_layer_types"};
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  decoder.attention.gate_function = GateFunction::kSoftplus;
  decoder.mixture.shared = {.names = kSharedExpert};
  decoder.mixture.names.selection_bias = "mlp.experts.e_score_correction_bias";
  return decoder;
}

absl::StatusOr<ModelSpec> ReadLaguna(const Json& config) {
  Decoder decoder = Laguna();
  const Json* gating = FindMember(config, "gating");
  const bool by_head = gating == nullptr || *gating == true || *gating == "per-head";
  if (!by_head && *gating != "per-element") {
    return Unsupported(R"("gating" is %.60s: expected true, "per-head" or "per-element")",
                       gating->dump());
  }
  decoder.attention.gate =
      by_head ? AttentionSpec::Gate::kEachHead : AttentionSpec::Gate::kEachValue;
  ASSIGN_OR_RETURN(decoder.mixture.logit_cap,
                   GetUnlessOff(config, Setting<double>{"moe_router_logit_softcapping"}));
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, decoder));
  constexpr std::string_view kHeads = "num_attention_heads_per_layer";
  const std::vector<AttentionSpec*> attentions = BlocksOf<AttentionSpec>(model);
  ASSIGN_OR_RETURN(const std::vector<int64_t> heads,
                   GetForEachLayer<int64_t>(config, kHeads, model.layer_count(),
                                            [&](int layer) { return attentions[layer]->heads; }));
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    AttentionSpec& attention = *attentions[layer];
    if (heads[layer] < 1 || heads[layer] > kMaxHeads || heads[layer] % attention.kv_heads != 0) {
      return Invalid("\"%s\" must have multiples of %d up to %d, but has %d", kHeads,
                     attention.kv_heads, kMaxHeads, heads[layer]);
    }
    attention.heads = static_cast<int>(heads[layer]);
  }
  return model;
}

// The sizes of latent attention where config.json gives none.
struct LatentDefaults {
  int64_t query_rank = 1536;
  int64_t latent_size = 512;
  int64_t key_size = 128;
  int64_t value_size = 128;
  // "partial_rotary_factor" is the rotary part's share of a whole key, and not of that part.
  bool shares_of_whole_key = false;
};

absl::StatusOr<LatentAttentionSpec> ReadLatentSizes(const Json& config, LatentDefaults defaults) {
  // `transformers` gives both norms this epsilon, whatever the model's own is.
  LatentAttentionSpec attention{.epsilon = 1e-6F,
                                .names = {.norm = "input_layernorm",
                                          .query = "self_attn.q_proj",
                                          .query_latent = "self_attn.q_a_proj",
                                          .query_norm = "self_attn.q_a_layernorm",
                                          .query_expansion = "self_attn.q_b_proj",
                                          .latent = "self_attn.kv_a_proj_with_mqa",
                                          .latent_norm = "self_attn.kv_a_layernorm",
                                          .key_expansion = "self_attn.k_b_proj",
                                          .value_expansion = "self_attn.v_b_proj",
                                          .fused_expansion = "self_attn.kv_b_proj",
                                          .output = "self_attn.o_proj"}};
  const auto get = [&](const Setting<int64_t>& setting, int most) {
    return GetMultiple(config, setting, kHeadSizeQuantum, most);
  };
  LatentShape& shape = attention.shape;
  ASSIGN_OR_RETURN(shape.latent_size, get({"kv_lora_rank", defaults.latent_size}, kMaxLatentSize));
  ASSIGN_OR_RETURN(shape.rope_size, get({"qk_rope_head_dim", 64}, kMaxLatentRopeSize));
  ASSIGN_OR_RETURN(shape.key_size, get({"qk_nope_head_dim", defaults.key_size}, 256));
  ASSIGN_OR_RETURN(shape.value_size, get({"v_head_dim", defaults.value_size}, 256));
  const Setting<int64_t> rank = {"q_lora_rank", defaults.query_rank};
  ASSIGN_OR_RETURN(const int64_t given_rank, GetUnlessOff(config, rank));
  if (given_rank > 0) {
    ASSIGN_OR_RETURN(attention.query_rank, GetSize(config, rank, kMaxWidth));
  }
  ASSIGN_OR_RETURN(attention.interleaved_rope, GetMember<bool>(config, "rope_interleave", true));
  return attention;
}

absl::StatusOr<ModelSpec> ReadWithLatents(const Json& config, Decoder decoder,
                                          LatentDefaults defaults) {
  ASSIGN_OR_RETURN(LatentAttentionSpec latent, ReadLatentSizes(config, defaults));
  const int whole_key = latent.shape.key_size + latent.shape.rope_size;
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads = {};
  keys.head_size = {.fallback = defaults.shares_of_whole_key ? whole_key : latent.shape.rope_size};
  if (defaults.shares_of_whole_key)
    keys.rope.share = {"partial_rotary_factor", 1.0 * latent.shape.rope_size / whole_key};
  keys.unsupported = {"attention_bias"};
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, decoder));
  const Rope& rope = model.ropes[0];
  if (rope.size() != latent.shape.rope_size || !rope.long_frequencies.empty())
    return Unsupported("latent attention needs one RoPE, of \"qk_rope_head_dim\" elements");
  latent.shape.heads = FindBlock<AttentionSpec>(model.layers[0])->heads;
  latent.scale = static_cast<float>(rope.latent_score_factor / std::sqrt(whole_key));
  for (LayerSpec& layer : model.layers) layer.blocks[0] = latent;
  if (model.mtp) model.mtp->layer.blocks[0] = latent;
  return model;
}

absl::StatusOr<ModelSpec> ReadDeepSeekV3(const Json& config) {
  Decoder decoder = WithMtpHead(SigmoidMixture());
  DecoderKeys& keys = decoder.keys;
  keys.mlp_size.fallback = 18432;
  keys.context.fallback = 4096;
  keys.experts.scale.fallback = 2.5;
  keys.experts.groups.fallback = 8;
  keys.experts.chosen_groups.fallback = 4;
  keys.experts.first_layer.fallback = 3;
  return ReadWithLatents(config, decoder, {});
}

absl::StatusOr<ModelSpec> ReadGlm4MoeLite(const Json& config) {
  Decoder decoder = WithMtpHead(SigmoidMixture());
  DecoderKeys& keys = decoder.keys;
  keys.mlp_size.fallback = 10240;
  keys.context.fallback = 202752;
  keys.norm_epsilon.fallback = 1e-5;
  keys.experts.count = 64;
  keys.experts.choices.fallback = 4;
  keys.experts.size.fallback = 1536;
  keys.experts.scale.fallback = 1.8;
  keys.experts.layer_types = "mlp_layer_types";
  return ReadWithLatents(config, decoder, {.query_rank = 768, .key_size = 192, .value_size = 256});
}

absl::StatusOr<ModelSpec> ReadMistral4(const Json& config) {
  Decoder decoder = SigmoidMixture();
  DecoderKeys& keys = decoder.keys;
  keys.mlp_size.fallback = 12288;
  keys.context.fallback = 1 << 20;
  keys.expected = R"({"scoring_func": "softmax"})";
  keys.rope.scales_queries = true;
  keys.rope.defaults = R"({"rope_type": "yarn", "rope_theta": 1e4, "factor": 128, "mscale": 1,
      "mscale_all_dim": 1, "original_max_position_embeddings": 8192, "llama_4_scaling_beta": 0.1})";
  keys.experts.count = 128;
  keys.experts.choices.fallback = 4;
  keys.experts.first_layer.fallback = 0;
  decoder.mixture.scoring = Scoring::kSoftmax;
  decoder.mixture.selection_bias = false;
  decoder.mixture.storage = MixtureSpec::Storage::kStacked;
  return ReadWithLatents(
      config, decoder,
      {.query_rank = 1024, .latent_size = 256, .key_size = 64, .shares_of_whole_key = true});
}

}  // namespace

std::vector<Family> DeepSeekFamilies() {
  return {{"deepseek_v3", ReadDeepSeekV3}, {"kimi_k2", ReadDeepSeekV3},
          {"glm4_moe", ReadGlm4Moe},       {"glm4_moe_lite", ReadGlm4MoeLite},
          {"minimax_m2", ReadMiniMaxM2},   {"laguna", ReadLaguna},
          {"mistral4", ReadMistral4}};
}

}  // namespace bitsift::model
