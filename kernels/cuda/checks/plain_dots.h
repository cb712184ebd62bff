// Single outputs of a GEMM in float32, with none of the machinery of the fast kernels: no shared
// memory, asynchronous copies, tensor cores or split-K.
#pragma once

#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

// One row of one slice of a stack, times one normed token.
struct Dot {
  int token = 0;
  int row = 0;
  int slice = 0;

  // The results. From the sizes of the weights and inputs follows how far rounding can move the
  // sum.
  float sum = 0;
  float terms_norm = 0;  // Euclidean, as are the others
  float weights_norm = 0;
  float weights_peak = 0;
  float inputs_norm = 0;
  float inputs_peak = 0;
};

void LaunchPlainDots(const Queue& queue, const Weights& stack, Precision precision,
                     const Inputs& inputs, Dot* dots, int count);

}  // namespace bitsift::gpu
