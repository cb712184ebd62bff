// The reader that most families share: in each layer, attention and then an MLP or experts. A
// family with more to say changes the ModelSpec that comes out, in its own file.
#pragma once

#include <vector>

#include "server/model/families/config_reader.h"
#include "server/model/families/rope_config.h"
#include "server/model/families/window_config.h"
#include "server/model/spec/model_spec.h"

namespace bitsift::model {

struct ExpertKeys {
  int64_t count = 0;  // where config.json gives none; 0 for a family that has no experts
  Setting<int64_t> choices;
  Setting<int64_t> size;
  Setting<bool> renormalize = {.fallback = true};
  Setting<int64_t> layer_step = {.fallback = 1};  // only every so many layers have experts
  std::string_view dense_layers;                  // a list of further layers that have none
};

struct DecoderKeys {
  // These four must be given, unless they have a fallback.
  Setting<int64_t> vocabulary = {"vocab_size"};
  Setting<int64_t> hidden_size;
  Setting<int64_t> layers;
  Setting<int64_t> heads;
  Setting<int64_t> kv_heads;   // 0: as many as heads
  Setting<int64_t> head_size;  // 0: hidden_size / heads
  Setting<int64_t> mlp_size;   // 0: 4 * hidden_size
  Setting<int64_t> context;
  Setting<double> norm_epsilon;
  Setting<std::string_view> activation;
  Setting<bool> tied_head;
  Setting<bool> qkv_bias;
  Setting<bool> attention_output_bias;
  Setting<bool> mlp_bias;
  std::vector<std::string_view> unsupported;  // members that must be absent, null or false
  RopeKeys rope;
  WindowKeys window;
  ExpertKeys experts;
};

// All that a family knows before it sees a config.json. ReadDecoder copies the specs, and fills in
// what the keys give.
struct Decoder {
  DecoderKeys keys;
  ModelSpec model;
  Wiring wiring = Wiring::kPreNorm;
  AttentionSpec attention;
  MlpSpec mlp;
  MixtureSpec mixture;
};

// Attention's scale is the usual one, 1 / sqrt(head size).
absl::StatusOr<ModelSpec> ReadDecoder(const Json& config, const Decoder& decoder);

// A Family::read for a family that needs nothing but its Decoder.
template <Decoder (*Describe)()>
absl::StatusOr<ModelSpec> ReadAs(const Json& config) {
  return ReadDecoder(config, Describe());
}

// Llama, from which most families start.
Decoder LlamaDecoder();

}  // namespace bitsift::model
