// What the parts of the CUDA back end share: the queue of work, and memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/gpu_options.h"

namespace bitsift::gpu {

inline constexpr int kWarpSize = 32;

// Where kernels are launched. A launch reports its failure through cudaGetLastError.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  int shared_bytes = 0;  // of a multiprocessor
  GpuOptions options;
  // Those of options.fast_paths that this GPU has.
  FastPaths uses = FastPaths::None();
};

// OK, or an error that says what was being done.
absl::Status CudaStatus(cudaError_t error, const char* doing);

// Of a multiprocessor's shared memory, for each of its blocks.
inline constexpr int kDriverSharedBytes = 1024;

// Before a launch with so much dynamic shared memory.
void AllowSharedMemory(const Queue& queue, const void* kernel, size_t bytes);

// Memory on the calling thread's current device.
absl::StatusOr<Buffer> AllocateOnDevice(int64_t bytes);

// Host memory that kernels can read and write at the same address.
absl::StatusOr<Buffer> AllocatePinned(int64_t bytes);

// Owns arrays in device memory, and keeps the first failure to allocate one. Each
// is an allocation of its own, so that a memory checker sees an overrun.
class DeviceArrays {
 public:
  template <typename T>
  T* Allocate(int64_t count) {
    if (count == 0 || !status_.ok()) return nullptr;
    absl::StatusOr<Buffer> buffer = AllocateOnDevice(count * sizeof(T));
    status_ = buffer.status();
    if (!buffer.ok()) return nullptr;
    return As<T>(buffers_.emplace_back(*std::move(buffer)));
  }

  unsigned* AllocateZeros(const Queue& queue, int64_t count) {
    auto* zeros = Allocate<unsigned>(count);
    if (zeros != nullptr) cudaMemsetAsync(zeros, 0, count * sizeof(unsigned), queue.stream);
    return zeros;
  }

  const absl::Status& status() const { return status_; }

 private:
  std::vector<Buffer> buffers_;
  absl::Status status_;
};

}  // namespace bitsift::gpu
