// Thread block clusters, of sm_90 and later. A block that was not launched in one is a cluster of
// its own, and so is every block of older code.
#pragma once

#include "kernels/cuda/device/ptx.cuh"

namespace bitsift::gpu {

struct Cluster {
  static constexpr int kMostBlocks = 4;

  // As Grid::cluster, which is 1, 2 or 4.
  __device__ explicit Cluster(int blocks) : size(blocks), rank(blockIdx.x & (blocks - 1)) {}

  // In the grid.
  __device__ int index() const { return blockIdx.x >> size / 2; }

  // As __syncthreads, for all the threads of the cluster and all its shared memory. A block may
  // touch another's memory only after one of these, and must not exit while others still do.
  __device__ void Sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
  }

  // The address, in another block's shared memory, of what this block has at `own`.
  __device__ static uint32_t AddressIn(int other_rank, const void* own) {
    uint32_t address = 0;
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(SharedAddress(own)), "r"(other_rank));
#endif
    return address;
  }

  // Stores to the same place in each block of the cluster.
  __device__ void Broadcast(uint2* own, uint2 value) const {
    *own = value;
#if __CUDA_ARCH__ >= 900
    const auto store = [&](int other) {
      asm volatile("st.shared::cluster.v2.u32 [%0], {%1, %2};" ::"r"(AddressIn(rank ^ other, own)),
                   "r"(value.x), "r"(value.y)
                   : "memory");
    };
    if (size == 1) return;
    store(1);
    if (size == 2) return;
    store(2);
    store(3);
#endif
  }

  int size;
  int rank;
};

}  // namespace bitsift::gpu
