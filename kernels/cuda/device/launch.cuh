// Programmatic dependent launch: on sm_90, a kernel starts while the one before it still runs.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/device/ptx.cuh"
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

__device__ inline std::byte* DynamicShared() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<std::byte*>(dynamic_shared);
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  bool starts_early = true;  // only for a kernel that calls AwaitEarlierKernels
  int cluster = 1;           // blocks, along x; more than one only with FastPaths::clusters
};

template <typename... Parameters, typename... Arguments>
void Launch(const Queue& queue, const Grid& grid, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  AllowSharedMemory(queue, reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (queue.uses.dependent_launch && grid.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks,  grid.threads, grid.shared_bytes,
                                  queue.stream, attributes,   count};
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
