// All of a model's modules, in the order of their use.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "server/model/blocks/ends.h"
#include "server/model/blocks/layers.h"

namespace bitsift::model {

// Points to device memory that it does not own.
struct ModelWeights {
  EndWeights ends;
  std::vector<LayerWeights> layers;
};

struct TensorLoaders {
  std::function<const Weights*(std::span<const TensorPart>)> stack;
  std::function<const float*(std::span<const TensorSpec>)> vectors;  // end to end
};

// Asks for each row of each tensor once, in the order of use.
ModelWeights AssembleWeights(const ModelSpec& model, const TensorLoaders& load);

// What AssembleWeights asks for.
std::vector<TensorSpec> ListTensors(const ModelSpec& model);

}  // namespace bitsift::model
