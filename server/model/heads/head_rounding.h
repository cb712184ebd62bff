// Two things that keep an embedding or a head, quantized at load, close to the original. Each takes
// out a large part that all rows, or all inputs, have in common, which would otherwise multiply
// the rounding error.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "server/model/load/weight_source.h"

namespace bitsift::model {

// The mean of these vectors, if taking it out would at least halve their length. Otherwise empty.
std::vector<float> DominantMean(std::span<const float> vectors, int64_t width);

// The mean of the rows as one row of f16, if it is most of each. Left in, it would set the scales.
std::optional<QuantMatrix> DominantMeanRow(const QuantMatrix& matrix);

// In f32.
QuantMatrix SubtractRow(const QuantMatrix& matrix, const QuantMatrix& row, ThreadPool& pool);

// Bias correction (Nagel et al., 2019): what the head's rounding takes from each logit for the
// DominantMean of its inputs. Empty if that is, or unless the head was quantized at load. The back
// end must have reserved room for the head's GEMM.
absl::StatusOr<std::vector<float>> CorrectiveHeadBias(const WeightSource& source, Backend& backend,
                                                      const EndWeights& weights,
                                                      std::vector<float> mean, ThreadPool& pool);

}  // namespace bitsift::model
