// Architectures as data. A family is one entry of the table in family.cc.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/operations.h"

namespace bitsift {

// In a layer that has experts in place of an MLP.
struct ExpertNames {
  std::string_view router;
  // Followed by an expert's number, and then by these. Without it, each tensor holds all experts.
  std::string_view each;
  std::vector<std::string_view> input;  // the gate and what it gates, or one that holds both
  std::string_view output;
};

// Modules' names, to which ".weight" and ".bias" are added. An empty one does not exist.
struct TensorNames {
  // Before every name but the head's. A checkpoint of the model without its head leaves it out.
  std::string_view body;
  std::string_view embedding;
  std::string_view positions;  // learned; without them, attention uses RoPE
  std::string_view layers;     // followed by a layer's number, and then by these:
  std::string_view attention_norm;
  std::vector<std::string_view> qkv;  // three, or one that holds all
  std::string_view query_norm;
  std::string_view key_norm;
  std::string_view attention_output;
  std::string_view mlp_norm;
  std::vector<std::string_view> mlp_input;  // the gate and what it gates, or one alone
  std::string_view mlp_output;
  std::string_view final_norm;
  std::string_view head;
  // Endings of the names of tensors that some checkpoints hold and that are no weights.
  std::vector<std::string_view> buffers;
  bool transposed = false;  // the layers' matrices have a row for each input
  bool norms_span_heads = false;
  ExpertNames experts;
};

// A member of config.json, with the value that `transformers` gives it if it is absent. One with no
// key always has that value.
template <typename T>
struct Setting {
  std::string_view key;
  T fallback = {};
};

struct ExpertKeys {
  int64_t count = 0;  // where config.json gives none; 0 for a family that has no experts
  Setting<int64_t> choices;
  Setting<int64_t> size;
  Setting<bool> renormalize = {.fallback = true};
  Setting<int64_t> layer_step = {.fallback = 1};  // only every so many layers have experts
  std::string_view dense_layers;                  // a list of others that have none
};

struct ConfigKeys {
  std::string_view hidden_size;
  std::string_view layers;
  std::string_view heads;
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
  Setting<bool> scale_by_head_size = {.fallback = true};
  Setting<bool> scale_by_layer;
  double rope_base = 10000;  // where config.json gives none
  Setting<double> embedding_multiplier = {.fallback = 1};
  Setting<double> attention_multiplier = {.fallback = 1};
  Setting<double> residual_multiplier = {.fallback = 1};
  Setting<double> logit_divisor = {.fallback = 1};
  std::vector<std::string_view> unsupported;  // members that must be absent or null
  ExpertKeys experts;
};

struct Family {
  std::string_view name;  // model_type in config.json
  NormKind norm;
  ConfigKeys keys;
  TensorNames tensors;
};

std::span<const Family> Families();

}  // namespace bitsift
