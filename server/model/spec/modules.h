// Modules: the tensors that a block declares, grouped by the linear operation that uses them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/model/spec/model_spec.h"

namespace bitsift::model {

// What decides a tensor's format.
enum class TensorRole {
  kLayerMatrix,
  kExpertMatrix,
  kVocabularyMatrix,
  kPerLayerTable,  // has a row for each token too, and is only ever read by row
  kRouterMatrix,   // of routers and of other gates that are too small to be worth quantizing
  kPositionMatrix,
  kMixerMatrix,
  kVector
};

// How a vector's stored order differs from ours: it is [any][outer][inner][run] there, and
// [any][inner][outer][run] here.
struct AxisSwap {
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t run = 1;

  int64_t StoredIndex(int64_t index) const {
    const int64_t place = index / run % (outer * inner);
    return index + (place % outer * inner + place / outer - place) * run;
  }
};

struct TensorSpec {
  std::string name;
  TensorRole role;
  int64_t rows;  // outputs; 1 for a vector
  int64_t columns;
  int slices = 0;       // if not 0, its rows are stored as that many matrices: of experts, or heads
  float added = 0;      // to each value of a vector
  int64_t padding = 0;  // rows that are stored after `rows`, and not loaded
  AxisSwap order;       // of a vector
  bool transposed = false;     // unless quantized, each slice is stored with a row for each input
  std::vector<int64_t> shape;  // of a vector that is stored with several dimensions

  // As a checkpoint has it, unless it is transposed.
  std::vector<int64_t> StoredShape() const;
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

// A norm, the matrices that read its result, and what follows them. Any member may be empty.
template <typename Stack, typename Vector>
struct ModuleOf {
  Vector norm_weight;
  Vector norm_bias;
  std::vector<Stack> stacks;  // each has one matrix, or one for each expert
  Vector bias;                // of all the stacks, end to end
  Vector output_norm;
  Vector parameters;  // any other vectors, whose meaning the block knows
};

using StackLayout = std::vector<TensorPart>;
using VectorLayout = std::vector<TensorSpec>;  // end to end

// Where a module stands. The quantizer walks modules by this, whatever their block.
enum class ModuleRole {
  kReadsResidual,   // through its own norm, or else through its block's router's, if any
  kRouter,          // reads the residual stream too, to choose experts
  kInner,           // inside a block
  kWritesResidual,  // its outputs are added to the stream
  kTable,           // its rows are added to the stream
};

struct ModuleSpec : ModuleOf<StackLayout, VectorLayout> {
  ModuleRole role = ModuleRole::kInner;
};

// A module on a device: the weights of one LinearOp. It owns none of them.
struct Projection {
  Norm norm;
  std::vector<const Weights*> matrices;
  const float* bias = nullptr;
  Norm output_norm;  // between the result and the residual stream
  const float* parameters = nullptr;
};

// Turns any kind of ModuleOf into a Projection. `load.stack` and `load.vectors` give the device's
// copy of a stack, and of vectors end to end.
template <typename Module>
Projection AssembleModule(const NormSpec& norms, const Module& module, auto&& load) {
  const auto vector = [&](const auto& values) {
    return values.empty() ? nullptr : load.vectors(values);
  };
  const auto norm = [&](const auto& weight) {
    return weight.empty() ? Norm{} : Norm{norms.kind, norms.epsilon, vector(weight)};
  };
  Projection projection{.norm = norm(module.norm_weight)};
  projection.norm.bias = vector(module.norm_bias);
  for (const auto& stack : module.stacks) projection.matrices.push_back(load.stack(stack));
  projection.bias = vector(module.bias);
  projection.output_norm = norm(module.output_norm);
  if (!module.output_norm.empty())
    projection.output_norm.epsilon = norms.output_epsilon.value_or(norms.epsilon);
  projection.parameters = vector(module.parameters);
  return projection;
}

// Declares modules whose names start with one prefix.
class ModuleBuilder {
 public:
  // The model must outlive it.
  ModuleBuilder(const ModelSpec& model, std::string prefix, Wiring wiring = Wiring::kPreNorm)
      : model_(model), prefix_(std::move(prefix)), wiring_(wiring) {}

  const ModelSpec& model() const { return model_; }
  int64_t hidden_size() const { return model_.hidden_size; }
  Wiring wiring() const { return wiring_; }

  TensorSpec Matrix(std::string_view name, TensorRole role, int64_t rows, int64_t columns) const;
  TensorSpec Bias(std::string_view name, int64_t size) const;
  TensorSpec Vector(std::string_view whole_name, int64_t size) const;

  // The weights, as CausalConvOp takes them, and perhaps a bias.
  ModuleSpec Convolution(std::string_view name, ConvShape shape, bool has_bias) const;

  // A module that has only a norm so far.
  ModuleSpec Normed(ModuleRole role, std::string_view norm, int64_t width) const;

  // Reads the residual stream, with matrix i giving rows[i] outputs. It has no norm if the wiring
  // calls for none, or if `norm` is empty.
  ModuleSpec Reader(std::string_view norm, std::span<const std::string_view> names,
                    const std::vector<int64_t>& rows, bool has_bias) const;

  // A reader whose one stored tensor holds `count` matrices of `rows` outputs each, as `run` rows
  // of each matrix in turn.
  ModuleSpec FusedReader(std::string_view norm, std::string_view name, int count, int64_t rows,
                         int64_t run, bool has_bias) const;

  // Adds to the residual stream, through `output_norm` if the wiring calls for one.
  ModuleSpec Writer(std::string_view name, int64_t columns, bool has_bias,
                    std::string_view output_norm) const;

 private:
  const ModelSpec& model_;
  std::string prefix_;
  Wiring wiring_;
};

}  // namespace bitsift::model
