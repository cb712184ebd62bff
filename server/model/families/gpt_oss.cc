// gpt-oss: attention sinks, a window in every other layer, and experts with biases and clamps.

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder GptOss() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 8;
  keys.head_size.fallback = 64;
  keys.context.fallback = 131072;
  keys.norm_epsilon.fallback = 1e-5;
  keys.qkv_bias.fallback = keys.attention_output_bias.fallback = true;
  keys.expected = R"({"swiglu_limit": 7, "swiglu_alpha": 1.702})";
  keys.window = {.size = {"sliding_window", 128}, .period = {.fallback = 2}};
  keys.rope.base.fallback = 150000;
  keys.rope.defaults = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
      "original_max_position_embeddings": 4096})";
  keys.experts = {128, {"num_experts_per_tok", 4}, {"intermediate_size", 2880}};
  decoder.attention.sinks = true;
  decoder.attention.names.sinks = "self_attn.sinks";
  MixtureSpec& mixture = decoder.mixture;
  mixture.activation = Activation::kClampedSwiglu;
  mixture.bias = true;
  mixture.storage = MixtureSpec::Storage::kTransposed;
  mixture.interleaved = true;
  mixture.names.router = "mlp.router";
  return decoder;
}

}  // namespace

std::vector<Family> GptOssFamilies() { return {{"gpt_oss", ReadAs<GptOss>}}; }

}  // namespace bitsift::model
