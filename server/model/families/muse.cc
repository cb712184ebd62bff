// Muse Glimmer: Gemma's sandwich of norms, with gated attention and no RoPE in its full layers.

#include <nlohmann/json.hpp>

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder MuseGlimmer() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 2;
  keys.head_size.fallback = 128;
  keys.mlp_size.fallback = 19968;
  keys.context.fallback = 131072;
  keys.norm_epsilon.fallback = 1e-5;
  keys.activation.key = "hidden_activation";
  keys.qkv_bias = keys.attention_output_bias = keys.mlp_bias = {};
  keys.unsupported = {"attention_bias"};
  keys.window.size = {"sliding_window", 2048};
  decoder.model.norm.offset = 1;
  decoder.model.embedding.normed = true;
  decoder.model.head.plain_norm = true;
  UseSandwichNorms(decoder);
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHeadUnweighted;
  decoder.attention.gate = AttentionSpec::Gate::kEachValue;
  decoder.attention.names.gate = "self_attn.gate_proj";
  return decoder;
}

absl::StatusOr<ModelSpec> ReadMuseGlimmer(const Json& config) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, MuseGlimmer()));
  ASSIGN_OR_RETURN(model.norm.output_epsilon, GetPositive(config, "post_norm_eps", 1e-8));
  ASSIGN_OR_RETURN(model.head.scale, GetPositive(config, "output_multiplier", 0.19611613513818404));
  ASSIGN_OR_RETURN(model.head.cap, GetPositive(config, "final_logit_softcapping", 20));
  ASSIGN_OR_RETURN(const double factor, GetPositive(config, "qk_scale_factor", 3.87));
  // Every fourth layer, counted from the last.
  const auto is_usually_full = [&](int layer) {
    return (model.layer_count() - 1 - layer) % 4 == 0;
  };
  // `transformers` asks only whether each is 0.
  ASSIGN_OR_RETURN(
      const std::vector<double> bases,
      GetForEachLayer<double>(config, "layer_rope_theta", model.layer_count(),
                              [&](int layer) { return is_usually_full(layer) ? 0 : 1; }));
  const bool has_types = FindMember(config, "layer_types") != nullptr;
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    AttentionSpec& attention = *FindBlock<AttentionSpec>(model.layers[layer]);
    attention.scale *= static_cast<float>(factor);
    if (bases[layer] == 0) attention.rope.reset();
    if (!has_types && is_usually_full(layer)) attention.window = 0;
  }
  return model;
}

}  // namespace

std::vector<Family> MuseFamilies() { return {{"muse_glimmer_text", ReadMuseGlimmer}}; }

}  // namespace bitsift::model
