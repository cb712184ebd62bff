// OLMoE and OLMo 3: one norm over all the queries, and one over all the keys.

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder Olmoe() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.context.fallback = 4096;
  keys.norm_epsilon.fallback = 1e-5;
  keys.mlp_bias = {};
  keys.unsupported = {"clip_qkv"};
  keys.experts = {
      64, {"num_experts_per_tok", 8}, {"intermediate_size", 2048}, {"norm_topk_prob", false}};
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kAllHeads;
  return decoder;
}

// Its norms follow the blocks.
Decoder Olmo3() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.norm_epsilon.fallback = 1e-5;
  keys.mlp_bias = {};
  keys.rope.base = keys.rope.window_base = {"rope_theta", 500000};
  keys.window = {.size = {"sliding_window", 4096}, .period = {.fallback = 4}};
  decoder.wiring = Wiring::kPostNorm;
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kAllHeads;
  decoder.attention.names.output_norm = "post_attention_layernorm";
  decoder.mlp.names.output_norm = "post_feedforward_layernorm";
  return decoder;
}

}  // namespace

std::vector<Family> OlmoFamilies() { return {{"olmoe", ReadAs<Olmoe>}, {"olmo3", ReadAs<Olmo3>}}; }

}  // namespace bitsift::model
