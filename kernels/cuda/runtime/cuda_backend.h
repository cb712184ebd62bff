#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/linear/kernel_choice.h"
#include "kernels/gpu_options.h"

namespace bitsift {

struct CudaOptions {
  GpuOptions gpu;
  std::optional<gpu::KernelChoice> forced;  // as in GemmPlan
  // The scratch memory for the weights that cuBLASLt is given at once, and again for their sums.
  int64_t slice_bytes = 64 << 20;
};

// Opens a GPU. If there is none that can be used, or the build has no CUDA, the error says why.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int index,
                                                           const CudaOptions& options = {});

}  // namespace bitsift
