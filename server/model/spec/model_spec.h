// A model as plain data, in the same terms for every family. families/ reads it from config.json,
// and blocks/ derives tensors, state and operations from it.
#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/ops/ops.h"
#include "server/model/spec/rope.h"

namespace bitsift::model {

// In each spec below, `names` are those of modules in a checkpoint, without ".weight" or ".bias". A
// block's names follow its layer's prefix. A name only finds a tensor, and decides nothing else.

// Multi-head or grouped-query attention over a KV cache.
struct AttentionSpec {
  enum class QkNorm { kNone, kEachHead, kAllHeads };
  // One matrix may hold all the queries, then the keys and the values, or those of each head in
  // turn.
  enum class QkvStorage { kSeparate, kConcatenated, kByHead };
  struct Names {
    std::string_view norm;
    std::vector<std::string_view> qkv;  // three if kSeparate, or else one
    std::string_view query_norm;
    std::string_view key_norm;
    std::string_view output;
    std::string_view output_norm;  // with Wiring::kSandwich

    bool operator==(const Names&) const = default;
  };

  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 1;          // of the scores
  float score_cap = 0;      // 0: none
  int window = 0;           // of a sliding window; 0: none
  std::optional<int> rope;  // an index into ModelSpec::ropes
  QkNorm qk_norm = QkNorm::kNone;
  bool qkv_bias = false;
  bool output_bias = false;
  QkvStorage storage = QkvStorage::kSeparate;
  Names names;

  int64_t query_width() const { return int64_t{heads} * head_size; }
  int64_t kv_width() const { return int64_t{kv_heads} * head_size; }
  bool operator==(const AttentionSpec&) const = default;
};

struct MlpSpec {
  struct Names {
    std::string_view norm;
    // If gated, the gate and the up projection, or one matrix that holds both in that order.
    std::vector<std::string_view> input;
    std::string_view output;
    std::string_view output_norm;  // with Wiring::kSandwich

    bool operator==(const Names&) const = default;
  };

  int size = 0;  // of the hidden layer
  Activation activation = Activation::kNone;
  bool gated = false;
  bool bias = false;
  Names names;

  bool operator==(const MlpSpec&) const = default;
};

// A mixture of experts, each of which is a gated MLP.
struct MixtureSpec {
  struct Names {
    std::string_view norm;
    std::string_view router;
    // Comes before an expert's number and the next two. Empty if each tensor stacks all experts.
    std::string_view each;
    std::vector<std::string_view> input;  // as in MlpSpec::Names
    std::string_view output;

    bool operator==(const Names&) const = default;
  };

  int experts = 0;
  int choices = 0;           // experts for each token
  int size = 0;              // of an expert's hidden layer
  bool renormalize = false;  // so that the chosen experts' weights add up to 1
  Activation activation = Activation::kNone;
  Names names;

  bool operator==(const MixtureSpec&) const = default;
};

// What reads the residual stream through a norm, and adds to it. Each kind has a file in blocks/.
using BlockSpec = std::variant<AttentionSpec, MlpSpec, MixtureSpec>;

enum class Wiring {
  kPreNorm,   // each block reads what the one before has added to
  kSandwich,  // as kPreNorm, with a second norm between a block's output and the stream
  kParallel,  // every block reads the layer's input
};

struct LayerSpec {
  std::vector<BlockSpec> blocks;
  Wiring wiring = Wiring::kPreNorm;

  bool operator==(const LayerSpec&) const = default;
};

// Of every norm in a model.
struct NormSpec {
  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  float offset = 0;  // added to the stored weights
};

struct EmbeddingSpec {
  struct Names {
    std::string_view tokens;
    std::string_view positions;
  };

  float scale = 1;
  bool learned_positions = false;
  Names names;
};

// The LM head.
struct HeadSpec {
  struct Names {
    std::string_view norm;
    std::string_view output;  // the only name that does not follow CheckpointNames::body
  };

  bool tied = false;  // its matrix is the embedding
  // A square matrix lies between the final norm and the head. `quantize` adds one to a tied head,
  // which cannot absorb that norm's weights.
  bool mixer = false;
  float scale = 1;  // of the logits
  float cap = 0;    // a soft cap on the logits; 0: none
  Names names;
};

// How a checkpoint names and stores its tensors.
struct CheckpointNames {
  struct Alias {
    std::string_view stored;
    std::string_view ours;
  };

  // The prefix of the modules' names. A checkpoint of the model without its head leaves it out.
  std::string_view body;
  std::string_view layers;  // comes before a layer's number
  // Suffixes of the names of tensors that some checkpoints hold and that are no weights.
  std::vector<std::string_view> buffers;
  // Prefixes of other parts of the model, such as a vision tower, which are not loaded.
  std::vector<std::string_view> other_parts;
  std::vector<Alias> aliases;  // of prefixes; the first that fits applies
  bool transposed = false;     // the layers' matrices have a row for each input, as Conv1D's do
};

// Where config.json states what pruning changes, so that `quantize` can write it back. An empty key
// does not exist in this family.
struct PrunableKeys {
  std::string_view section;  // the member that holds the others, if not config.json itself
  std::string_view layers;
  std::string_view tied_head;
  std::string_view mlp_size;
  std::string_view expert_size;
  std::string_view expert_layer_step;
  std::string_view dense_layers;
  std::string_view window_patterns;
  bool numbers_matter = false;  // a layer's mathematics depends on its number
};

struct ModelSpec {
  std::string_view architecture;  // model_type in config.json
  int vocabulary = 0;
  int padding_tokens = 0;  // further rows of the embedding and the head, which are not loaded
  int hidden_size = 0;
  int context = 0;
  NormSpec norm;
  float residual_scale = 1;  // of what each block adds to the residual stream
  EmbeddingSpec embedding;
  std::vector<LayerSpec> layers;
  HeadSpec head;
  std::vector<Rope> ropes;
  CheckpointNames checkpoint;
  PrunableKeys prunable;

  int layer_count() const { return static_cast<int>(layers.size()); }
};

// The first block of a kind in a layer, or null. Const if the layer is.
template <typename Kind>
auto* FindBlock(auto& layer) {
  decltype(std::get_if<Kind>(layer.blocks.data())) found = nullptr;
  for (auto& block : layer.blocks) {
    if (found == nullptr) found = std::get_if<Kind>(&block);
  }
  return found;
}

// All the blocks of a kind in a model, in order. Const if the model is.
template <typename Kind>
auto BlocksOf(auto& model) {
  std::vector<decltype(FindBlock<Kind>(model.layers[0]))> found;
  for (auto& layer : model.layers) {
    for (auto& block : layer.blocks) {
      if (auto* own = std::get_if<Kind>(&block)) found.push_back(own);
    }
  }
  return found;
}

}  // namespace bitsift::model
