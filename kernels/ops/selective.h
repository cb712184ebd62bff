// Operations that compute only some of a head's logits, and read only those rows.
#pragma once

#include <cstdint>

#include "kernels/ops/linear.h"
#include "kernels/sampling.h"

namespace bitsift {

// Multiplies by the chosen rows of one matrix, which differ from token to token. The outputs of
// all other rows become minus infinity, and their weights are not decoded.
struct ChosenRowsOp {
  LinearOp linear;                  // one matrix; no activation or accumulation
  int most_rows = 0;                // that any token has
  const int32_t* starts = nullptr;  // [linear.tokens + 1], indexes into `rows`
  const int32_t* rows = nullptr;    // each token's, ascending and without repeats

  bool operator==(const ChosenRowsOp&) const = default;
};

// The upper plane of kInt4Plus4 misses a weight by its group's scale times one of the sixteen
// numbers from -7.5 to 7.5. Taken as independent and equally likely, these make the error of a
// row's output sub-Gaussian, with the variance
//
//   21.25 * sum over groups of (scale^2 * sum over the group of input^2).
//
// So the error exceeds 6.5 deviations with a probability below exp(-6.5^2 / 2) = 7e-10. The
// constant is 6.5 deviations, divided by the square root of the sum over groups.
inline constexpr float kCoarseErrorBound = 6.5F * 4.61F;

// A DitheredCopy's errors are independent and uniform by construction, with a variance of 1 / 12 in
// place of 21.25. Half a deviation more covers the worst case of the CPU's rounding of the inputs.
inline constexpr float kCopyErrorBound = (6.5F + 0.5F) * 0.2887F;

// A scan of a copy would read about as much as a narrower matrix has.
inline constexpr int kLeastRescoredBits = 6;
inline constexpr int kMaxRescoredTopK = 20;
inline constexpr int kMaxRescoredColumns = 1 << 15;
inline constexpr int kRescoreScratch = 64;

// How many of the highest logits can be drawn, if no penalty applies. 0 stands for all.
constexpr int32_t TopKOf(const SamplingSettings& settings) {
  return settings.temperature == 0 ? 1 : settings.top_k;
}

// Turns the logits of a scan into those of `linear`, for every row that could be among a token's
// TopKOf best by the scan's error bound, and perhaps for a few more. All other logits become minus
// infinity, and one that is minus infinity stays so.
struct RescoreOp {
  // One matrix of at most kMaxRescoredColumns, and of kLeastRescoredBits or more; no activation,
  // accumulation or coarse tokens. `linear.output` holds what Scan() gave.
  LinearOp linear;
  const SampleRequest* requests = nullptr;  // [linear.tokens]; TopKOf is 1 to kMaxRescoredTopK
  float* scratch = nullptr;                 // [linear.tokens][kRescoreScratch]
  // Rises by the rows that were read, including any that the layout interleaves with them.
  uint32_t* rows_read = nullptr;
  // The matrix's DitheredCopy. Without one, the matrix is plain kInt4Plus4, and the scan reads its
  // upper plane.
  const Weights* copy = nullptr;

  LinearOp Scan() const {
    LinearOp scan = linear;
    if (copy == nullptr) {
      scan.coarse_tokens = scan.tokens;
      return scan;
    }
    scan.weights = {copy};
    // An integer matrix rounds its inputs as the copy does. A float one does not round them, so the
    // copy must come close.
    const Codec codec = linear.weights[0]->format().codec;
    if (codec != Codec::kInt6 && codec != Codec::kInt8) scan.input_bits = 16;
    return scan;
  }

  const Weights* scanned() const { return copy != nullptr ? copy : linear.weights[0]; }
  float error_bound() const { return copy != nullptr ? kCopyErrorBound : kCoarseErrorBound; }
  bool operator==(const RescoreOp&) const = default;
};

}  // namespace bitsift
