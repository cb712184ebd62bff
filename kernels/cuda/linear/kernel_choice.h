// Which kernel multiplies a batch, and how its columns are split among blocks (split-K).
#pragma once

#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

enum class GemmKernel {
  kSmallBatch,  // mma.sync, for up to 16 tokens: small_batch_gemm.cuh
  kTiled,       // mma.sync: tiled_gemm.cuh
  kHopper,      // wgmma: hopper_gemm.cuh
  kCublas,      // dequantize + cuBLASLt: cublas_gemm.cu
};

struct KernelChoice {
  GemmKernel kernel = GemmKernel::kSmallBatch;
  int block_tokens = 0;
  GemmType type = GemmType::k16Bit;
};

inline constexpr int kMostBlockTokens = 128;

KernelChoice ChooseKernel(const Queue& queue, Codec codec, int tokens, bool has_cublas);

// For the grouped GEMM of experts, whose passes have up to this many tokens.
KernelChoice ChoosePassKernel(const Queue& queue, int tokens);

// A launch of a fused kernel, before its columns are split.
struct UnsplitGrid {
  int64_t blocks = 0;
  int steps = 0;            // that a block takes along the columns
  int64_t most_blocks = 0;  // whose partial sums fit the scratch memory
  bool has_passes = false;  // through experts
};

// Split-K: how many of the steps each block takes.
int ChooseSplitSteps(const Queue& queue, GemmKernel kernel, const UnsplitGrid& grid);

// The partial sums that split-K has room for, in a GEMM of up to this many tokens.
int64_t SplitKFloats(const Queue& queue, int64_t tokens);

}  // namespace bitsift::gpu
