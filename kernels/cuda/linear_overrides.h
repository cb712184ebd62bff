#pragma once

namespace bitsift {

// Replaces the choices that the CUDA back end makes for a matrix product, for tests and benchmarks.
// A member that is 0 leaves the choice to the back end.
struct LinearOverrides {
  int least_dense_tokens = 0;  // the batch from which cuBLASLt multiplies
};

}  // namespace bitsift
