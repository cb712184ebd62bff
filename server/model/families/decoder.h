// The reader that most families share: in each layer, attention and then an MLP or experts. A
// family with more to say changes the ModelSpec that comes out, in its own file.
#pragma once

#include <vector>

#include "server/model/families/config/config_reader.h"
#include "server/model/families/config/mixture_config.h"
#include "server/model/families/config/rope_config.h"
#include "server/model/families/config/window_config.h"
#include "server/model/spec/model_spec.h"

namespace bitsift::model {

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
  std::string_view expected = "{}";           // as ExpectMembers takes it
  // How many more layers the checkpoint may hold, of an MTP head.
  Setting<int64_t> draft_layers;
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
  bool has_rope = true;  // unless it has learned positions
  AttentionSpec attention;
  MlpSpec mlp;
  MixtureSpec mixture;
};

// Attention's scale is the usual one, 1 / sqrt(head size).
absl::StatusOr<ModelSpec> ReadDecoder(const Json& config, const Decoder& decoder);

// The MLP that ReadDecoder gives a layer, for a family that puts its layers together itself.
absl::StatusOr<MlpSpec> ReadMlp(const Json& config, const Decoder& decoder, int hidden_size);

// Puts `block` in place of attention in the layers whose "layer_types" call for a recurrent block,
// or, without that list, in those that are `usually_recurrent`.
absl::Status AddRecurrentBlocks(const Json& config, const BlockSpec& block,
                                absl::FunctionRef<bool(int layer)> usually_recurrent,
                                ModelSpec& model);

// A Family::read for a family that needs nothing but its Decoder.
template <Decoder (*Describe)()>
absl::StatusOr<ModelSpec> ReadAs(const Json& config) {
  return ReadDecoder(config, Describe());
}

// Llama, from which most families start.
Decoder LlamaDecoder();

// Gives each block a norm on both sides, with Gemma's names.
void UseSandwichNorms(Decoder& decoder);

// The two usual ways to name a shared expert.
inline const MlpSpec::Names kSharedExperts = {
    .input = {"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"},
    .output = "mlp.shared_experts.down_proj"};
inline const MlpSpec::Names kSharedExpert = {
    .input = {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"},
    .output = "mlp.shared_expert.down_proj"};

}  // namespace bitsift::model
