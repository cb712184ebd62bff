// Gemma 2 and 3: a norm on both sides of each block, sliding windows in most layers, and soft caps.

#include <cmath>

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

constexpr std::string_view kScoreCap = "attn_logit_softcapping";
constexpr std::string_view kLogitCap = "final_logit_softcapping";

Decoder Gemma2() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.vocabulary.fallback = 256000;
  keys.hidden_size.fallback = 2304;
  keys.layers.fallback = 26;
  keys.heads.fallback = 8;
  keys.kv_heads.fallback = 4;
  keys.head_size.fallback = 256;
  keys.mlp_size.fallback = 9216;
  keys.context.fallback = 8192;
  keys.activation = {"hidden_activation", "gelu_pytorch_tanh"};
  keys.tied_head.fallback = true;
  keys.mlp_bias = {};
  keys.window = {.size = {"sliding_window", 4096}, .period = {.fallback = 2}};
  decoder.model.norm.offset = 1;
  UseSandwichNorms(decoder);
  return decoder;
}

Decoder Gemma3() {
  Decoder decoder = Gemma2();
  DecoderKeys& keys = decoder.keys;
  keys.vocabulary.fallback = 262208;
  keys.context.fallback = 131072;
  // `transformers` accepts this key and then caps nothing, so its meaning is unclear.
  keys.unsupported.push_back(kScoreCap);
  keys.rope.base.fallback = 1e6;
  keys.rope.window_base = {"rope_local_base_freq", 10000};
  keys.window.period = {"sliding_window_pattern", 6};
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  return decoder;
}

absl::StatusOr<ModelSpec> ReadGemma(const Json& config, const Decoder& decoder,
                                    const Setting<double>& score_cap,
                                    const Setting<double>& logit_cap) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, decoder));
  model.embedding.scale = static_cast<float>(std::sqrt(model.hidden_size));
  ASSIGN_OR_RETURN(model.head.cap, GetUnlessOff(config, logit_cap));
  ASSIGN_OR_RETURN(const double cap, GetUnlessOff(config, score_cap));
  ASSIGN_OR_RETURN(const double size, GetPositive(config, "query_pre_attn_scalar", 256));
  for (AttentionSpec* attention : BlocksOf<AttentionSpec>(model)) {
    attention->scale = static_cast<float>(1 / std::sqrt(size));
    attention->score_cap = static_cast<float>(cap);
  }
  return model;
}

absl::StatusOr<ModelSpec> ReadGemma2(const Json& config) {
  return ReadGemma(config, Gemma2(), {kScoreCap, 50}, {kLogitCap, 30});
}

absl::StatusOr<ModelSpec> ReadGemma3Text(const Json& config) {
  return ReadGemma(config, Gemma3(), {}, {kLogitCap, 0});
}

}  // namespace

void UseSandwichNorms(Decoder& decoder) {
  decoder.wiring = Wiring::kSandwich;
  decoder.attention.names.output_norm = "post_attention_layernorm";
  decoder.mlp.names.norm = "pre_feedforward_layernorm";
  decoder.mlp.names.output_norm = "post_feedforward_layernorm";
}

std::vector<Family> GemmaFamilies() {
  return {{"gemma2", ReadGemma2}, {"gemma3_text", ReadGemma3Text}};
}

}  // namespace bitsift::model
