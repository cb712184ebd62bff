#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/families/family.h"
#include "server/model/spec/rope.h"

namespace bitsift {

struct ExpertsConfig {
  int count = 0;  // in a layer that has any
  int choices = 0;
  int size = 0;
  bool renormalize = false;
  std::vector<bool> in_layer;  // empty in a model that has none
};

// What config.json says, in the same terms for every family.
struct ModelConfig {
  const Family* family = nullptr;
  int vocabulary = 0;
  int padding_tokens = 0;  // rows of the embedding and the head after those, which are not loaded
  int hidden_size = 0;
  int mlp_size = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int context = 0;
  float norm_epsilon = 0;
  Activation activation = Activation::kNone;
  bool tied_head = false;
  bool head_mixer = false;  // a square matrix lies between the final norm and the head
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  bool scale_by_head_size = false;
  bool scale_by_layer = false;
  bool parallel_residual = false;  // the MLP reads the layer's input, and not attention's result
  std::vector<int> windows;        // each layer's AttentionOp::window
  std::vector<Rope> ropes;         // as ReadRopes gives them; none if positions are learned
  float embedding_multiplier = 1;
  float attention_multiplier = 1;
  float residual_multiplier = 1;
  float logit_divisor = 1;
  float score_cap = 0;  // 0: none
  float logit_cap = 0;
  ExpertsConfig experts;

  bool HasExperts(int layer) const { return !experts.in_layer.empty() && experts.in_layer[layer]; }
  int64_t query_width() const { return int64_t{heads} * head_size; }
  int64_t kv_width() const { return int64_t{kv_heads} * head_size; }
  float AttentionScale(int layer) const;
  size_t RopeIndex(int layer) const { return ropes.size() > 1 && windows[layer] > 0 ? 1 : 0; }
};

// A setting that would change the mathematics and that we do not follow is UNIMPLEMENTED.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder);

}  // namespace bitsift
