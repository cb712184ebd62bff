// The tensors that a configuration calls for, by their place in the model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/model/spec/config.h"

namespace bitsift {

enum class TensorRole {
  kLayerMatrix,
  kExpertMatrix,
  kVocabularyMatrix,
  kRouterMatrix,
  kPositionMatrix,
  kMixerMatrix,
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

// A norm, the matrices that read its result, and what follows them. Any member may be empty.
template <typename Stack, typename Vector>
struct ModuleOf {
  Vector norm_weight;
  Vector norm_bias;
  std::vector<Stack> stacks;  // each has one matrix, or one for each expert
  Vector bias;                // of all the stacks, end to end
  Vector output_norm;
};

using StackLayout = std::vector<TensorPart>;
using VectorLayout = std::vector<TensorSpec>;  // end to end
using ModuleLayout = ModuleOf<StackLayout, VectorLayout>;

// Indexes of modules. Where there are experts, the router has their norm.
namespace slot {
enum InLayer {
  kQkv,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutput,
  kRouter,
  kMlpInput,
  kMlpOutput,
  kInLayer
};
// The final norm is the mixer's, if there is one, and otherwise the head's. A tied head has no
// stack.
enum AtEnds { kEmbedding, kPositions, kHeadMixer, kHead, kAtEnds };
}  // namespace slot

std::vector<ModuleLayout> DescribeLayer(const ModelConfig& config, int layer);
std::vector<ModuleLayout> DescribeEnds(const ModelConfig& config);

}  // namespace bitsift
