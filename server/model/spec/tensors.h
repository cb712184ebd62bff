// Where each tensor goes in the forward pass.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/ops/ops.h"
#include "server/model/spec/layout.h"

namespace bitsift {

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
  Projection head_mixer;  // it has no matrix in most models
  Projection head;
  // Each is null, or one row that was subtracted from all of its matrix's before rounding.
  const Weights* embedding_mean = nullptr;
  const Weights* head_mean = nullptr;
};

struct TensorLoaders {
  std::function<const Weights*(std::span<const TensorPart>)> stack;
  std::function<const float*(std::span<const TensorSpec>)> vectors;  // end to end
};

// `load` is like TensorLoaders, for the module's own kinds of stack and vector.
template <typename Module>
Projection AssembleModule(const ModelConfig& config, const Module& module, const auto& load) {
  const auto vector = [&](const auto& values) {
    return values.empty() ? nullptr : load.vectors(values);
  };
  const auto norm = [&](const auto& weight) {
    return weight.empty() ? Norm{} : Norm{config.family->norm, config.norm_epsilon, vector(weight)};
  };
  Projection projection{.norm = norm(module.norm_weight)};
  projection.norm.bias = vector(module.norm_bias);
  for (const auto& stack : module.stacks) projection.matrices.push_back(load.stack(stack));
  projection.bias = vector(module.bias);
  projection.output_norm = norm(module.output_norm);
  return projection;
}

// From a layer's modules, in the order of their slots.
LayerWeights AssembleLayer(std::span<const Projection> modules);

// Asks for each row of each tensor once, in the order of use.
ModelWeights AssembleWeights(const ModelConfig& config, const TensorLoaders& load);

// What AssembleWeights asks for.
std::vector<TensorSpec> ListTensors(const ModelConfig& config);

}  // namespace bitsift
