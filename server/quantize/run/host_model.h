// The parts of the original model, on the host, where they can be changed.
#pragma once

#include <vector>

#include "server/model/load/weight_source.h"
#include "server/quantize/methods/algebra.h"
#include "server/quantize/recipe.h"

namespace bitsift::quantizer {

using HostModule = ModuleOf<std::vector<QuantMatrix>, std::vector<float>>;
using HostModules = std::vector<HostModule>;  // by slot

// Gives each part as the recipe's rotation leaves it: the same function, in other coordinates.
class HostModel {
 public:
  // The source and the pool must outlive it.
  HostModel(const WeightSource& source, const Recipe& recipe, ThreadPool& pool);

  // The original's, but that the head may have been untied or given a mixer.
  const ModelConfig& config() const { return config_; }

  // In the checkpoint. A tensor that it lacks has the embedding's, or f16 if it is the mixer.
  QuantFormat StoredFormat(const TensorSpec& spec) const;

  absl::StatusOr<HostModules> ReadLayer(int layer) const;
  absl::StatusOr<HostModules> ReadEnds() const;

 private:
  absl::StatusOr<HostModules> Read(const std::vector<ModuleLayout>& layout) const;

  const WeightSource& source_;
  ThreadPool& pool_;
  ModelConfig config_;
  Matrix residual_rotation_;  // each is empty if there is none
  Matrix value_rotation_;
};

// What a module's matrices read: each row of `residual`, through its norm.
Matrix Normalize(const ModelConfig& config, const HostModule& module, Matrix residual);

// The residual stream before the first layer.
Matrix Embed(const ModelConfig& config, const HostModules& ends, std::span<const int32_t> tokens);

}  // namespace bitsift::quantizer
