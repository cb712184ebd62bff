// Architectures as data. A family is one entry of the table in family.cc.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/ops/ops.h"

namespace bitsift {

// In a layer that has experts in place of an MLP.
struct ExpertNames {
  std::string_view router;
  // Followed by an expert's number, and then by these. Without it, each tensor holds all experts.
  std::string_view each;
  std::vector<std::string_view> input;  // the gate and what it gates, or one that holds both
  std::string_view output;
};

// Another start that a tensor's name may have, and what it stands for.
struct Renaming {
  std::string_view stored;
  std::string_view ours;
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
  std::string_view attention_output_norm;  // before the residual is added
  std::string_view mlp_norm;
  std::vector<std::string_view> mlp_input;  // the gate and what it gates, or one alone
  std::string_view mlp_output;
  std::string_view mlp_output_norm;
  std::string_view final_norm;
  std::string_view head;
  // Endings of the names of tensors that some checkpoints hold and that are no weights.
  std::vector<std::string_view> buffers;
  // Starts of the names of other parts of the model, such as a vision tower, which are not loaded.
  std::vector<std::string_view> other_parts;
  std::vector<Renaming> renamings;  // the first that fits applies
  bool transposed = false;          // the layers' matrices have a row for each input
  bool qkv_by_head = false;  // the one qkv holds a head's query, key and value, then the next's
  bool fused_gate = false;   // the one mlp_input holds the gate, then what it gates
  float norm_offset = 0;     // added to every norm's stored weights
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

// Which layers see only a window of the latest positions. "layer_types", if given, overrides
// `first_layer` and `period`.
struct WindowKeys {
  Setting<int64_t> size;  // with no key, the family has no windows; null or 0: this model has none
  Setting<bool> enabled = {.fallback = true};
  Setting<int64_t> first_layer;  // those before it see everything
  Setting<int64_t> period;       // and so does the last of every so many, unless that is 0
  std::string_view patterns;     // or else a list of [["global" or "local", ...], repeats]
};

// The old keys. What "rope_parameters" holds comes first.
struct RopeKeys {
  Setting<double> base = {"rope_theta", 10000};
  Setting<double> window_base;              // with a key, layers with a window have their own RoPE
  Setting<double> share = {.fallback = 1};  // of a head that turns; with no key, it must be all
  int64_t original_context = 0;             // where config.json gives none; 0: the context
};

struct ConfigKeys {
  std::string_view section;  // the member that holds all the others, if not config.json itself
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
  Setting<bool> scale_by_head_size = {.fallback = true};
  Setting<bool> scale_by_layer;
  Setting<double> scale_by_size = {.fallback = 1};  // as by the head's, with this number
  Setting<bool> parallel_residual;
  bool scale_embedding = false;  // by the square root of hidden_size
  Setting<double> score_cap;     // null or 0: none
  Setting<double> logit_cap;
  Setting<double> embedding_multiplier = {.fallback = 1};
  Setting<double> attention_multiplier = {.fallback = 1};
  Setting<double> residual_multiplier = {.fallback = 1};
  Setting<double> logit_divisor = {.fallback = 1};
  std::vector<std::string_view> unsupported;  // members that must be absent, null or false
  RopeKeys rope;
  WindowKeys window;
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
