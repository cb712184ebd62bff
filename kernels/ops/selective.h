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

inline constexpr int kMaxRescoredTopK = 20;
inline constexpr int kMaxRescoredColumns = 1 << 15;
inline constexpr int kRescoreScratch = 64;

// How many of the highest logits can be drawn, if no penalty applies. 0 stands for all.
constexpr int32_t TopKOf(const SamplingSettings& settings) {
  return settings.temperature == 0 ? 1 : settings.top_k;
}

// Turns logits from the upper plane into logits from both, for every row that could be among a
// token's TopKOf best by kCoarseErrorBound, and perhaps for a few more. All other logits become
// minus infinity, and one that is minus infinity stays so.
struct RescoreOp {
  // One matrix of plain kInt4Plus4, of at most kMaxRescoredColumns; no activation, accumulation or
  // coarse tokens. `linear.output` holds what `linear` gave with all its tokens coarse.
  LinearOp linear;
  const SampleRequest* requests = nullptr;  // [linear.tokens]; TopKOf is 1 to kMaxRescoredTopK
  float* scratch = nullptr;                 // [linear.tokens][kRescoreScratch]
  // Rises by the rows that were read, including any that the layout interleaves with them.
  uint32_t* rows_read = nullptr;

  bool operator==(const RescoreOp&) const = default;
};

}  // namespace bitsift
