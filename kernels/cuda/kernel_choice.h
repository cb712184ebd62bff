// Which kernel multiplies a batch.
#pragma once

#include "kernels/cuda/gpu.h"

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
  Activations activations = Activations::k16Bit;
};

inline constexpr int kMostBlockTokens = 128;

KernelChoice ChooseKernel(const Queue& queue, Codec codec, int tokens, bool has_cublas);

// For passes of up to this many tokens through experts.
KernelChoice ChoosePassKernel(const Queue& queue, int tokens);

}  // namespace bitsift::gpu
