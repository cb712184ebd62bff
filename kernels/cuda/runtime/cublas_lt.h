#pragma once

#include <memory>

#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

// sums = operands * transpose(weights), in device memory, with float sums, or int32 ones of int8.
struct CublasGemm {
  enum class Type { kF16, kBf16, kInt8, kFp8 };

  int64_t tokens = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  Type type = Type::kF16;
  const void* weights = nullptr;   // [rows][columns]
  const void* operands = nullptr;  // [tokens][columns]
  void* sums = nullptr;            // [tokens][rows]
  std::byte* workspace = nullptr;  // [CublasLt::kWorkspaceBytes]
};

// cuBLASLt on the current device. It is opened at run time: linked, it would stop the program from
// starting where it is absent, and cost 150 MB where it is not used.
class CublasLt {
 public:
  static constexpr int64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for Hopper

  static absl::StatusOr<std::unique_ptr<CublasLt>> Open();

  virtual ~CublasLt() = default;

  // Whether the library has a kernel for the GEMM's sizes and type.
  virtual bool CanMultiply(const CublasGemm& gemm) = 0;

  // Queues the GEMM. Its arrays are aligned to 256 bytes.
  virtual absl::Status Multiply(cudaStream_t stream, const CublasGemm& gemm) = 0;
};

}  // namespace bitsift::gpu
