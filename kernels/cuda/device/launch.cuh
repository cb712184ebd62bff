// Programmatic dependent launch: on sm_90, a kernel starts while the one before it still runs.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

// Returns once the kernels before this one have ended and their writes are visible (PTX manual,
// griddepcontrol). Until then a thread may read only what never changes after loading, such as
// weights, and may write only shared memory. Every thread that touches other global memory must
// call it first.
__device__ inline void AwaitWithoutRelease() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has called this or ended. It must follow a wait, so that
// at most two kernels run at once, and waiting for one is waiting for all before it.
__device__ inline void ReleaseNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void AwaitEarlierKernels() {
  AwaitWithoutRelease();
  ReleaseNextKernel();
}

// A warp's cp.async writes whole lines of shared memory only if it starts at one. Half a sector
// off, it also reads each sector from the L2 cache twice.
inline constexpr int kSharedLineBytes = 128;

__device__ inline std::byte* DynamicShared() {
  extern __shared__ __align__(kSharedLineBytes) uint4 dynamic_shared[];
  return reinterpret_cast<std::byte*>(dynamic_shared);
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  bool starts_early = true;  // only for a kernel that awaits earlier ones
};

template <typename... Parameters, typename... Arguments>
void Launch(const Queue& queue, const Grid& grid, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  AllowSharedMemory(queue, reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = queue.uses.dependent_launch && grid.starts_early ? 1 : 0;
  const cudaLaunchConfig_t config{grid.blocks,  grid.threads, grid.shared_bytes,
                                  queue.stream, &early,       attributes};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Whether this block is the last of `count` to have stored what they share. All its threads call
// it.
__device__ inline bool ArrivesLast(unsigned* arrivals, unsigned count) {
  // The barriers extend one thread's release and acquire to the block (PTX manual, causality).
  __syncthreads();
  const bool last =
      threadIdx.x + threadIdx.y == 0 && CountArrival(arrivals, count - 1) == count - 1;
  return __syncthreads_or(last) != 0;
}

}  // namespace bitsift::gpu
