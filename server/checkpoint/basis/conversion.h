// Moving what was made for the original model, such as a LoRA adapter, into a recorded basis.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/basis/basis.h"

namespace bitsift::checkpoint {

// Adds outputs[r] * inputs[k] to a matrix's element in row r and column k. A LoRA adapter has one
// term for each rank: a column of its B, and a row of its A.
struct RankOneTerm {
  std::vector<float> outputs;
  std::vector<float> inputs;
};

struct ConvertedDelta {
  std::vector<RankOneTerm> terms;
  // To add to the matrix's bias, where that took in a layer norm's bias. Otherwise empty.
  std::vector<float> bias;
};

// The terms that do to the quantized model's matrix what `terms` do to the original's. Fails unless
// they have the original's shape.
absl::StatusOr<ConvertedDelta> ConvertDelta(const MatrixBasis& basis,
                                            std::vector<RankOneTerm> terms);

}  // namespace bitsift::checkpoint
