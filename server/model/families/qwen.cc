// Qwen2 and Qwen3, with and without experts.

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder Qwen2() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.mlp_size.fallback = 22016;
  keys.context.fallback = 32768;
  keys.qkv_bias = {.fallback = true};
  keys.attention_output_bias = {.fallback = false};
  keys.mlp_bias = {.fallback = false};
  keys.window = {.size = {"sliding_window", 4096},
                 .enabled = {"use_sliding_window", false},
                 .first_layer = {"max_window_layers", 28}};
  return decoder;
}

Decoder Qwen3() {
  Decoder decoder = Qwen2();
  DecoderKeys& keys = decoder.keys;
  keys.head_size.fallback = 128;
  keys.qkv_bias = {"attention_bias", false};
  keys.attention_output_bias = {"attention_bias", false};
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  return decoder;
}

Decoder Qwen3Moe() {
  Decoder decoder = Qwen3();
  DecoderKeys& keys = decoder.keys;
  keys.head_size.fallback = 0;
  keys.mlp_size.fallback = 6144;
  keys.window.first_layer = {};
  keys.experts = {.count = 128,
                  .choices = {"num_experts_per_tok", 8},
                  .size = {"moe_intermediate_size", 768},
                  .renormalize = {"norm_topk_prob", false},
                  .layer_step = {"decoder_sparse_step", 1},
                  .dense_layers = "mlp_only_layers"};
  return decoder;
}

}  // namespace

std::vector<Family> QwenFamilies() {
  return {{"qwen2", ReadAs<Qwen2>}, {"qwen3", ReadAs<Qwen3>}, {"qwen3_moe", ReadAs<Qwen3Moe>}};
}

}  // namespace bitsift::model
