#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace bitsift {

// Opens a GPU. If there is none that can be used, or the build has no CUDA, the error says why.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int index);

}  // namespace bitsift
