// Which kernel multiplies a batch, and how its columns are split among blocks.
#pragma once

#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

enum class Kernel {
  kNarrow,  // mma.sync, for a few tokens: narrow_linear.cu
  kWide,    // mma.sync: wide_linear.cu
  kHopper,  // wgmma: hopper_linear.cu
  kDense,   // decodes into scratch memory, for cuBLASLt
};

struct KernelChoice {
  Kernel kernel = Kernel::kNarrow;
  int block_tokens = 0;
  GemmType activations = GemmType::k16Bit;
};

inline constexpr int kMostBlockTokens = 128;

KernelChoice ChooseKernel(const Queue& queue, Codec codec, int tokens, bool has_cublas);

// For passes of up to this many tokens through experts.
KernelChoice ChoosePassKernel(const Queue& queue, int tokens);

// A launch of a fused kernel, before its columns are split.
struct UnsplitGrid {
  int64_t blocks = 0;
  int steps = 0;            // that a block takes along the columns
  int64_t most_blocks = 0;  // whose partial sums fit the scratch memory
  bool has_passes = false;  // through experts
};

// Split-K: how many of the steps each block takes.
int ChooseSplitSteps(const Queue& queue, Kernel kernel, const UnsplitGrid& grid);

}  // namespace bitsift::gpu
