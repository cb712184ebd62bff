// The parts of the original model, on the host, where they can be changed.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/model/load/weight_source.h"
#include "server/quantize/methods/algebra.h"
#include "server/quantize/methods/basis_change.h"
#include "server/quantize/recipe.h"
#include "server/quantize/run/per_layer_embedding.h"

namespace bitsift::quantizer {

struct HostModule : model::ModuleOf<std::vector<QuantMatrix>, std::vector<float>> {
  // Notes that the inputs of all its matrices took this step.
  void NoteInputStep(const std::shared_ptr<const checkpoint::BasisStep>& step);

  std::map<std::pair<size_t, size_t>, BasisChange> changes;  // of stacks[first][second]
};
using HostModules =
    std::vector<HostModule>;  // in the order of DescribeLayer's or DescribeEnds' modules

// Among the stacks of attention's reader: the third if they are apart, before that of any gates.
inline size_t ValueStack(const HostModule& qkv) {
  return std::min<size_t>(qkv.stacks.size() - 1, 2);
}

// Some text on its way through the layers, from position 0.
struct Window {
  Matrix residual;  // a row for each token
  std::vector<int32_t> tokens;
  // The pages of keys and values that later layers read, by the layer that wrote them.
  std::map<int, std::vector<std::byte>> caches;
};

// A row vector x becomes x * matrix.
struct Rotation {
  Matrix matrix;
  std::optional<uint64_t> seed;  // of the RandomRotation that `matrix` is; none for an identity
};

// Gives each part as the recipe's rotation leaves it: the same function, in other coordinates.
class HostModel {
 public:
  // The source and the pool must outlive it.
  HostModel(const model::WeightSource& source, const Recipe& recipe, ThreadPool& pool);

  // The original's, but that the head may have been untied or given a mixer.
  const model::ModelSpec& spec() const { return spec_; }

  // In the checkpoint. A tensor that it lacks has the embedding's, or f16 if it is the mixer.
  QuantFormat StoredFormat(const model::TensorSpec& spec) const;

  absl::StatusOr<HostModules> ReadLayer(int layer) const;
  // Without the per-layer table, which may be larger than all the layers together.
  absl::StatusOr<HostModules> ReadEnds() const;
  // Nothing if the model has none.
  absl::StatusOr<std::optional<PerLayerEmbedding>> ViewPerLayerEmbedding() const;

 private:
  absl::StatusOr<HostModules> Read(const std::vector<model::ModuleSpec>& layout) const;

  const model::WeightSource& source_;
  ThreadPool& pool_;
  model::ModelSpec spec_;
  std::optional<Rotation> residual_rotation_;
  std::optional<uint64_t> value_seed_;  // of the rotation of attention's values
};

// What a module's matrices read: each row of `residual`, through any norm that it has.
Matrix Normalize(const model::ModelSpec& spec, const HostModule& module, Matrix residual);

// Before the first layer.
Window Embed(const model::ModelSpec& spec, const HostModules& ends,
             std::span<const int32_t> tokens);

}  // namespace bitsift::quantizer
