#pragma once

#include <string>

#include "kernels/quant/codec.h"

namespace bitsift {

// The type of both operands of a GPU's large GEMMs, to which weights and activations are rounded.
enum class GemmType { k16Bit, kInt8, kFp8 };

// Whether a codec's matrices may be multiplied in 8 bits.
constexpr bool HasByteKernels(Codec codec) {
  return codec == Codec::kInt4 || codec == Codec::kInt8 || codec == Codec::kFp8;
}

// The ways to go faster that a GPU can do without. Each is used where the GPU has it.
struct FastPaths {
  static constexpr FastPaths None() {
    return {.dependent_launch = false, .wgmma = false, .graphs = false, .cublaslt = false};
  }

  bool dependent_launch = true;  // a kernel starts while the one before it runs: sm_90 and later
  bool wgmma = true;             // with bulk copies: sm_90 only
  bool graphs = true;            // a decode step is one CUDA graph
  bool cublaslt = true;          // multiplies the largest batches, where it is installed
};

struct GpuOptions {
  GemmType activations = GemmType::k16Bit;
  bool deterministic = false;  // a token's results are batch-invariant
  bool portable = false;       // uses nothing that only sm_90 has
  FastPaths fast_paths;
  // The most time that the self-check spends on timing kernels. With 0, or `deterministic`, all
  // choices are the built-in ones.
  double tune_seconds = 0;
  // Where the choices that come of that are kept between runs. If empty, they are not kept.
  std::string plan_folder;
};

}  // namespace bitsift
