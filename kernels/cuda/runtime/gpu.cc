#include "kernels/cuda/runtime/gpu.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace bitsift::gpu {

absl::Status CudaStatus(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  // The runtime also keeps the error, and the next launch would be blamed for it.
  cudaGetLastError();
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrFormat("CUDA failed while %s: %s (%s)", doing, cudaGetErrorString(error),
                          cudaGetErrorName(error))};
}

void AllowSharedMemory(const Queue& queue, const void* kernel, size_t bytes) {
  cudaFuncAttributes now = {};
  cudaFuncGetAttributes(&now, kernel);
  // All there is, so the limit never falls under what a graph, or another thread, still needs.
  if (bytes > static_cast<size_t>(now.maxDynamicSharedSizeBytes)) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         queue.shared_bytes - kDriverSharedBytes - now.sharedSizeBytes);
  }
  // Kernels overlap on a multiprocessor only while it need not divide its memory anew.
  if (queue.uses.dependent_launch && now.preferredShmemCarveout != cudaSharedmemCarveoutMaxShared) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                         cudaSharedmemCarveoutMaxShared);
  }
}

absl::StatusOr<Buffer> AllocateOnDevice(int64_t bytes) {
  void* memory = nullptr;
  if (const cudaError_t error = cudaMalloc(&memory, std::max<int64_t>(bytes, 1))) {
    return CudaStatus(
        error, absl::StrFormat("allocating %d MiB on the GPU", CeilDiv(bytes, 1 << 20)).c_str());
  }
  return Buffer(static_cast<std::byte*>(memory), cudaFree);
}

absl::StatusOr<Buffer> AllocatePinned(int64_t bytes) {
  void* memory = nullptr;
  if (const cudaError_t error = cudaMallocHost(&memory, std::max<int64_t>(bytes, 1))) {
    return CudaStatus(error, "allocating pinned host memory");
  }
  return Buffer(static_cast<std::byte*>(memory), cudaFreeHost);
}

}  // namespace bitsift::gpu
