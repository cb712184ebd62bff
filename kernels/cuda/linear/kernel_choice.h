// Which kernel multiplies a batch, and how it divides the work.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/gpu_options.h"

namespace bitsift::gpu {

struct Queue;

enum class GemmKernel {
  kSmallBatch,  // mma.sync, for up to 16 tokens: small_batch_gemm.cuh
  kTiled,       // mma.sync: tiled_gemm.cuh
  kHopper,      // wgmma: hopper_gemm.cuh
  kCublas,      // dequantize + cuBLASLt: cublas_gemm.cu
};

inline constexpr int kMostSmallBatchTokens = 16;
inline constexpr int kMostBlockTokens = 256;
inline constexpr int kLeastCublasTokens = 65;
// As KernelChoice::splits, for the Hopper kernel: all blocks get equally many steps.
inline constexpr int kStreamK = -1;

// A member that is 0 follows a rule, which takes the sizes of the GEMM and of the GPU.
struct KernelChoice {
  GemmKernel kernel = GemmKernel::kSmallBatch;
  int block_tokens = 0;
  int splits = 0;     // of the columns (split-K), or as many as there is room for
  int occupancy = 0;  // blocks of the small-batch kernel for each multiprocessor
  GemmType type = GemmType::k16Bit;

  bool operator==(const KernelChoice&) const = default;
};

// Such as "hopper128", "smallbatch8/splits=2" or "cublas". It leaves out the type.
std::string NameOf(const KernelChoice& choice);

// How a choice divides a GEMM, once its rules and limits are applied.
struct GemmGrid {
  int blocks = 0;
  int split_steps = 0;  // of a block that shares an output tile with others; 0 if none does

  bool operator==(const GemmGrid&) const = default;
};

// What a choice depends on.
struct GemmShape {
  QuantFormat format;  // as packed
  int64_t rows = 0;    // of all the matrices
  int64_t columns = 0;
  int tokens = 0;
};

// The choice of the built-in table, for a GPU that has not been tuned.
KernelChoice BuiltInChoice(const Queue& queue, const GemmShape& shape);

// The choices that could be the fastest, the built-in one first. All have the same type.
std::vector<KernelChoice> Candidates(const Queue& queue, const GemmShape& shape);

// The choice with the type of the GEMM's operands, if it can run that GEMM.
std::optional<KernelChoice> Adapted(const Queue& queue, const GemmShape& shape,
                                    KernelChoice choice);

// For a grouped GEMM whose passes have up to this many tokens, and start at any token. The tile may
// hold fewer.
KernelChoice ChoosePassKernel(const Queue& queue, int tokens);

// For experts that get `share` tokens each on average, in a batch that is not small. The built-in
// choice comes first.
std::vector<KernelChoice> ExpertCandidates(const Queue& queue, int share, bool are_common);

// The partial sums that split-K has room for, in a GEMM of up to this many tokens.
int64_t SplitKFloats(const Queue& queue, int64_t tokens);

}  // namespace bitsift::gpu
