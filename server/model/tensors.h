// The tensors that a configuration calls for, and where each goes in the forward pass.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/operations.h"
#include "server/model/config.h"

namespace bitsift {

enum class TensorRole { kLayerMatrix, kVocabularyMatrix, kPositionMatrix, kVector };

struct TensorSpec {
  std::string name;
  TensorRole role;
  int64_t rows;  // outputs; 1 for a vector
  int64_t columns;
};

// The weights of one LinearOp.
struct Projection {
  Norm norm;
  std::vector<const Weights*> matrices;
  const float* bias = nullptr;
};

struct LayerWeights {
  Projection qkv;
  Norm query_norm;
  Norm key_norm;
  Projection attention_output;
  Projection mlp_input;
  Projection mlp_output;
};

// Points to device memory that it does not own.
struct ModelWeights {
  const Weights* embedding = nullptr;
  const Weights* positions = nullptr;
  std::vector<LayerWeights> layers;
  Projection head;
};

struct TensorLoaders {
  std::function<const Weights*(const TensorSpec&)> matrix;
  std::function<const float*(std::span<const TensorSpec>)> vectors;  // end to end
};

// Asks for each tensor once, in the order of use.
ModelWeights AssembleWeights(const ModelConfig& config, const TensorLoaders& load);

// What AssembleWeights asks for.
std::vector<TensorSpec> ListTensors(const ModelConfig& config);

}  // namespace bitsift
