// The tensors that a configuration calls for, and where each goes in the forward pass.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/operations.h"
#include "server/model/config.h"

namespace bitsift {

enum class TensorRole {
  kLayerMatrix,
  kExpertMatrix,
  kVocabularyMatrix,
  kRouterMatrix,
  kPositionMatrix,
  kVector
};

struct TensorSpec {
  std::string name;
  TensorRole role;
  int64_t rows;  // outputs; 1 for a vector
  int64_t columns;
  int slices = 0;       // if not 0, its rows are stored as that many matrices, one for each expert
  float added = 0;      // to each value of a vector
  int64_t padding = 0;  // rows that are stored after `rows`, and not loaded
  std::vector<int64_t> order;  // if not empty, the stored index of each value of a vector
};

// Some rows of a tensor: runs of neighbours, whose starts are `stride` rows apart.
struct TensorPart {
  TensorSpec tensor;
  int64_t first_row = 0;
  int64_t rows = tensor.rows;
  int64_t run = rows;
  int64_t stride = run;

  int64_t RowOf(int64_t index) const { return first_row + index / run * stride + index % run; }
};

// The weights of one LinearOp.
struct Projection {
  Norm norm;
  std::vector<const Weights*> matrices;
  const float* bias = nullptr;
  Norm output_norm;  // between the result and the residual
};

struct LayerWeights {
  Projection qkv;
  Norm query_norm;
  Norm key_norm;
  Projection attention_output;
  // Either these two, or the next two.
  Projection mlp_input;
  Projection mlp_output;
  Projection router;  // whose norm is also the experts'
  ExpertWeights experts;
};

// Points to device memory that it does not own.
struct ModelWeights {
  const Weights* embedding = nullptr;
  const Weights* positions = nullptr;
  std::vector<LayerWeights> layers;
  Projection head;
};

struct TensorLoaders {
  std::function<const Weights*(std::span<const TensorPart>)> stack;
  std::function<const float*(std::span<const TensorSpec>)> vectors;  // end to end
};

// Asks for each row of each tensor once, in the order of use.
ModelWeights AssembleWeights(const ModelConfig& config, const TensorLoaders& load);

// What AssembleWeights asks for.
std::vector<TensorSpec> ListTensors(const ModelConfig& config);

}  // namespace bitsift
