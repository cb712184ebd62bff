// Linked in place of the CUDA back end, in a build without it.

#include "kernels/cuda/runtime/cuda_backend.h"

namespace bitsift {

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int /*index*/,
                                                           const CudaOptions& /*options*/) {
  return absl::FailedPreconditionError("this build of bitsift has no CUDA back end");
}

}  // namespace bitsift
