#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/gpu_options.h"

namespace bitsift {

// The fused GEMM kernels, each with the tokens that a block of it takes.
enum class GemmTile { kSmallBatch8, kSmallBatch16, kTiled32, kTiled64, kHopper64, kHopper128 };

// Replaces the choices that the CUDA back end makes for a GEMM, for tests and benchmarks.
// A member that is 0 or empty leaves the choice to the back end. Experts are not affected.
struct GemmOverrides {
  int least_cublas_tokens = 0;  // the batch from which cuBLASLt multiplies
  // For the batches that the tile can take on this GPU, unless `least_cublas_tokens` claims them.
  std::optional<GemmTile> tile;
  int splits = 0;  // of the columns (split-K), or as many as the scratch memory has room for
};

struct CudaOptions {
  GpuOptions gpu;
  GemmOverrides overrides;
  // The scratch memory for the weights that cuBLASLt is given at once, and again for their sums.
  int64_t slice_bytes = 64 << 20;
};

// Opens a GPU. If there is none that can be used, or the build has no CUDA, the error says why.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int index,
                                                           const CudaOptions& options = {});

}  // namespace bitsift
