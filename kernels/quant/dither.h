// Subtractive dither: a rounding whose errors are independent and uniform, whatever the weights.
// Rounding to nearest promises neither. It turns all the small weights beside a large one into
// zeros, and their errors add up for an input that is aligned with the row.
#pragma once

#include <cstdint>

#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"
#include "kernels/random.h"

namespace bitsift {

inline constexpr QuantFormat kDitheredFormat{Codec::kInt4, 32};

// Uniform in [-0.5, 0.5). All rows share it, so that one sum for each group adds it back to a
// product. A bound on one row's error needs no independence between rows.
BITSIFT_HOST_DEVICE constexpr float DitherOf(int64_t column) {
  constexpr uint64_t kSeed = 0xD17E;
  return RandomUnit(kSeed, column) - 0.5F;
}

// A copy in kDitheredFormat, with the source's input map. With `step` for a group's scale times its
// row's factor, each weight of the source is
//
//   (the copy's value + DitherOf(column) + error) * step,
//
// where the error is uniform from -0.5 to 0.5, and independent of the others in its row. No scale
// exceeds 1 in magnitude.
QuantMatrix DitheredCopy(QuantMatrix source, ThreadPool& pool);

}  // namespace bitsift
