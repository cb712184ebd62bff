// Converting weights to another format, with no calibration data.
#pragma once

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"

namespace bitsift {

// Rounds each weight to its nearest code, under the scale that gave its group the least weighted
// squared error in a short search. The result is the same on every processor and for any number of
// threads. Fails if a weight is not finite, or would not be in `format`.
// The scales of kInt4Plus4 are chosen for the `favoured` precision.
absl::StatusOr<QuantMatrix> Quantize(const QuantMatrix& source, QuantFormat format,
                                     ThreadPool& pool, Precision favoured = Precision::kCoarse);

// Clips nothing, and rounds each weight up or down by a draw that depends only on the seed and the
// weight's place. That loses more than Quantize, but without bias.
absl::StatusOr<QuantMatrix> QuantizeStochastically(const QuantMatrix& source, QuantFormat format,
                                                   uint64_t seed, ThreadPool& pool);

// Fails if a weight or a scale is not finite.
absl::Status CheckFinite(const QuantMatrix& matrix, ThreadPool& pool);

}  // namespace bitsift
