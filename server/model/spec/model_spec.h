// A model as plain data, in the same terms for every family. families/ reads it from config.json,
// and blocks/ derives tensors, state and operations from it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "server/model/spec/block_specs.h"
#include "server/model/spec/rope.h"

namespace bitsift::model {

enum class Wiring {
  kPreNorm,   // each block reads what the one before has added to
  kSandwich,  // as kPreNorm, with a second norm between a block's output and the stream
  kPostNorm,  // as kSandwich, with no norm before a block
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
  float offset = 0;                     // added to the stored weights
  std::optional<float> output_epsilon;  // of the norms that follow a block, if they have their own
};

// The start of an MTP head. It norms a token's embedding and a hidden state, puts them side by side
// in that order, and projects them into the residual stream. A hidden state is what a model's final
// norm gives, or the head's own.
struct JoinSpec {
  std::string_view embedding_norm;
  std::string_view hidden_norm;
  std::string_view projection;
};

struct EmbeddingSpec {
  struct Names {
    std::string_view tokens;
    std::string_view positions;
    std::string_view per_layer_tokens;
    std::string_view per_layer_projection;
    std::string_view per_layer_norm;
  };

  float scale = 1;
  bool learned_positions = false;
  bool normed = false;  // by an RMSNorm with no weights
  // If not 0, a second table and a projection of the embedding give each token this many values for
  // each layer's PerLayerInputSpec.
  int per_layer_size = 0;
  std::optional<JoinSpec> join;  // only in an MTP head
  Names names;
};

// The LM head.
struct HeadSpec {
  struct Names {
    std::string_view norm;
    std::string_view output;  // it follows CheckpointNames::body only in an MTP head
  };

  bool tied = false;  // its matrix is the embedding
  // A square matrix lies between the final norm and the head. `quantize` adds one to a tied head,
  // which cannot absorb that norm's weights.
  bool mixer = false;
  bool plain_norm = false;  // the final norm has no NormSpec::offset
  float scale = 1;          // of the logits
  float cap = 0;            // a soft cap on the logits; 0: none
  Names names;
};

// How a checkpoint names and stores its tensors.
struct CheckpointNames {
  struct Alias {
    std::string stored;
    std::string ours;
  };

  // What the names of a layer's modules start with.
  std::string LayerPrefix(int layer) const {
    return layers.empty() ? body : body + std::string(layers) + "." + std::to_string(layer) + ".";
  }

  // The prefix of the modules' names. A checkpoint of the model without its head leaves it out.
  std::string body;
  std::string_view layers;  // comes before a layer's number; if empty, the only layer has neither
  // Suffixes of the names of tensors that some checkpoints hold and that are no weights.
  std::vector<std::string_view> buffers;
  // Prefixes of other parts of the model, such as a vision tower, which are not loaded.
  std::vector<std::string_view> other_parts;
  // Prefixes, after `body`, of tensors that the model's own layers do not use.
  std::vector<std::string> unused;
  std::vector<Alias> aliases;  // of prefixes; the first that fits applies
  std::vector<Alias> endings;  // likewise, of suffixes
  bool transposed = false;     // the layers' matrices have a row for each input, as Conv1D's do
};

// Where config.json states what pruning changes, so that `quantize` can write it back. An empty key
// does not exist in this family.
struct PrunableKeys {
  std::string_view section;  // the member that holds the others, if not config.json itself
  std::string_view layers;
  std::string_view tied_head;
  std::string_view mlp_size;
  std::string_view adjusts_mlp_size;  // a flag, which must be off for that to be the real size
  std::string_view expert_size;
  std::string_view shared_expert_size;  // with none, it is a multiple of an expert's
  std::string_view expert_layer_step;
  std::string_view first_expert_layer;
  std::string_view dense_layers;
  std::string_view window_patterns;
};

// The multi-token prediction (MTP) head that a checkpoint may hold beside its model: a JoinSpec,
// one layer and a final norm, which guess the token after next.
struct MtpSpec {
  // What its tensors' names start with. If empty, they are those of a layer after the model's last.
  std::string_view prefix;
  JoinSpec join;
  HeadSpec::Names head;
  LayerSpec layer;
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
  std::optional<MtpSpec> mtp;  // if the family has one that we can run
  std::vector<Rope> ropes;
  CheckpointNames checkpoint;
  PrunableKeys prunable;

  int layer_count() const { return static_cast<int>(layers.size()); }
  bool is_mtp_head() const { return embedding.join.has_value(); }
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
