// Programmatic dependent launch: on sm_90, a kernel starts while the one before it still runs.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

// Returns once the kernels before this one have ended and their writes are visible (PTX manual,
// griddepcontrol), and then lets the next one start. Until then a thread may read only what never
// changes after loading, such as weights, and may write only shared memory.
//
// Every thread that touches other global memory must call it first. As the next kernel is released
// only here, at most two run at once, and waiting for one is waiting for all before it.
__device__ inline void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  bool starts_early = true;  // only for a kernel that calls AwaitEarlierKernels
};

template <typename... Parameters, typename... Arguments>
void Launch(const Queue& queue, const Grid& grid, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  constexpr size_t kDefaultSharedBytes = 47 << 10;
  if (grid.shared_bytes > kDefaultSharedBytes) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes);
  }
  // Kernels overlap on a multiprocessor only while it need not divide its memory anew.
  if (queue.uses.dependent_launch) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                         cudaSharedmemCarveoutMaxShared);
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const bool starts_early = queue.uses.dependent_launch && grid.starts_early;
  const cudaLaunchConfig_t config{grid.blocks,  grid.threads, grid.shared_bytes,
                                  queue.stream, &early,       starts_early};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Whether this block is the last of `count` to have stored what they share. All its threads call
// it.
__device__ inline bool ArrivesLast(unsigned* arrivals, unsigned count) {
  // Release and acquire, as in the programming guide's example for __threadfence: each thread's
  // stores are visible to the device before the count rises, and the last block reads after it.
  __threadfence();
  __syncthreads();
  // atomicInc wraps to zero at the last arrival, ready for the next launch.
  const bool last = threadIdx.x + threadIdx.y == 0 && atomicInc(arrivals, count - 1) == count - 1;
  __threadfence();
  return __syncthreads_or(last) != 0;
}

}  // namespace bitsift::gpu
