// The best rows of an LM head's scan. Runs of rows are dealt into buckets in turn, and each
// bucket's best row is its leader.
#pragma once

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

// A run is a pair of strips, so the scan's epilogue needs one reduction for each.
inline constexpr int kLeaderRun = kPairRows;

// Neither a masked row nor a NaN can lead. Among equal logits, the last row does.
__device__ inline LeaderKey KeyOf(float logit, int row) {
  return logit > -INFINITY ? LeaderKey{RankOf(logit)} << 32 | (row + 1) : 0;
}

// -1 for a bucket without a leader.
__device__ inline int RowOf(LeaderKey key) { return static_cast<int>(key) - 1; }

// Offers the best of a run's keys to its bucket. The half of a warp that holds the run calls it
// together. A maximum does not depend on the order in which blocks arrive.
__device__ inline void Nominate(LeaderKey* leaders, LeaderKey key) {
  const uint32_t rank = key >> 32;
  const uint32_t best = __reduce_max_sync(0xFFFFU << (threadIdx.x & kStripRows), rank);
  if (rank == best && rank != 0)
    atomicMax(leaders + static_cast<unsigned>(RowOf(key)) / kLeaderRun % kLeaderBuckets, key);
}

}  // namespace bitsift::gpu
