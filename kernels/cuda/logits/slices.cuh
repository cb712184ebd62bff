// Loading a slice of logits, and summing up a row from the summaries of its slices.
//
// Slices are the same in any batch, and their floats are added in a fixed order. So the bits of a
// log-probability do not depend on the size of a team.
#pragma once

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/logits/team.cuh"

namespace bitsift::gpu::sampling {

inline constexpr float kLog2E = 1.442695041F;
// RankOf the infinities. A slice's NaN ranks above both.
inline constexpr uint32_t kLowestRank = 0x007FFFFF;
inline constexpr uint32_t kInfiniteRank = 0xFF800000;

__device__ inline float LogitOf(uint32_t rank) {
  return __uint_as_float(rank ^ (~static_cast<int32_t>(rank) >> 31 | 0x80000000));
}

// A lane's logits of a slice: four neighbours in each half, so that loads are wide and coalesced.
struct Slice {
  static constexpr int kHalf = kSliceLogits / 2;

  __device__ int Id(int i) const { return first_id + i / 4 * kHalf + i % 4; }

  // The rank of the lane's highest logit, or of its NaN.
  __device__ uint32_t LaneRank() const {
    float best = logits[0];
#pragma unroll
    for (int i = 1; i < kLaneLogits; ++i)
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(logits[i]));
    return RankOf(best);
  }

  __device__ uint32_t BestRank() const { return __reduce_max_sync(kAllLanes, LaneRank()); }

  // The lowest id that has this logit.
  __device__ uint32_t FirstId(float logit) const {
    uint32_t offset = 1U << 31;
#pragma unroll
    for (int i = kLaneLogits - 1; i >= 0; --i)
      offset = logits[i] == logit ? Id(i) - first_id : offset;
    return __reduce_min_sync(kAllLanes, first_id + offset);
  }

  // The sum of exp(logit - best), or NaN if `best` is not finite.
  __device__ float SumOfExponentials(float best) const {
    float sum = 0;
#pragma unroll
    for (const float logit : logits) sum += exp2f((logit - best) * kLog2E);
    return WarpReduce(sum, Sum());
  }

  // The row must be aligned, and have room for whole slices.
  __device__ void Store(float* row) const {
#pragma unroll
    for (int i = 0; i < kLaneLogits; i += 4) {
      *reinterpret_cast<float4*>(row + Id(i)) = {logits[i], logits[i + 1], logits[i + 2],
                                                 logits[i + 3]};
    }
  }

  int first_id;
  float logits[kLaneLogits];
};

// Past its end, a row reads as minus infinity.
struct Row {
  __device__ float At(int id) const { return id < size ? logits[id] : -INFINITY; }

  __device__ Slice Load(int index) const {
    Slice slice{static_cast<int>(index * kSliceLogits + threadIdx.x % kWarpSize * 4)};
    const bool is_aligned = reinterpret_cast<uintptr_t>(logits) % sizeof(float4) == 0;
    if (is_aligned && index < size / kSliceLogits) {
      const auto* quads = reinterpret_cast<const float4*>(logits + slice.first_id);
      const float4 low = quads[0];
      const float4 high = quads[Slice::kHalf / 4];
      return {slice.first_id, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i) slice.logits[i] = At(slice.Id(i));
    return slice;
  }

  const float* logits;
  int size;
};

// What the first pass keeps of a slice. An operation fills the fields that it needs.
struct alignas(16) Summary {
  uint32_t rank;  // of the best logit, after any penalties
  uint32_t id;    // the lowest that has the best logit
  // Before the penalties: the best logit, and SumOfExponentials of it.
  uint32_t model_rank;
  float model_sum;
};

inline constexpr ScratchArray<Summary> kSummaries{{"summaries of logits"}};  // [rows][slices]

__device__ inline uint32_t BlockMax(uint32_t value) {
  __shared__ uint32_t of_warps[kWarps];
  value = __reduce_max_sync(kAllLanes, value);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warps[threadIdx.x % kWarps];
  __syncthreads();
  return __reduce_max_sync(kAllLanes, value);
}

// Turns a logit into its log-probability.
struct LogSoftmax {
  __device__ float operator()(float logit) const { return logit - best - log_sum; }

  float best;
  float log_sum;
};

// The summaries of the block's row. A warp calls Write, and the whole block the others.
class Summaries {
 public:
  __device__ Summaries(Summary* all, const Teams& teams)
      : summaries_(all + blockIdx.y * teams.slices), count_(teams.slices) {}

  __device__ void Write(int slice, const Summary& summary) const {
    if (threadIdx.x % kWarpSize == 0) summaries_[slice] = summary;
  }

  __device__ uint32_t BestRank() const { return BlockMax(ThreadMax(&Summary::rank)); }

  // The lowest id whose logit has the best rank.
  __device__ int BestId(uint32_t best_rank) const {
    uint32_t id = ~0U;
    ForEach([&](Summary slice) { id = slice.rank == best_rank ? min(id, slice.id) : id; });
    return ~BlockMax(~id);
  }

  // A rank that at least `count` logits reach, and seldom many times more: the slices are put into
  // `count` groups or more, and each group has a logit that reaches the lowest of their best.
  __device__ uint32_t RankReachedBy(int count) const {
    if (count > kThreads) return kLowestRank;
    uint32_t rank = ThreadMax(&Summary::rank);
    for (int lanes = 1; lanes < kWarpSize && 2 * lanes * count <= kThreads; lanes *= 2)
      rank = max(rank, __shfl_xor_sync(kAllLanes, rank, lanes));
    return ~BlockMax(~rank);
  }

  __device__ LogSoftmax ModelLogSoftmax() const {
    const float best = LogitOf(BlockMax(ThreadMax(&Summary::model_rank)));
    float sum = 0;
    ForEach([&](Summary slice) {
      if (slice.model_rank != kLowestRank)
        sum += slice.model_sum * exp2f((LogitOf(slice.model_rank) - best) * kLog2E);
    });
    return {best, logf(BlockReduce(sum, Sum()))};
  }

 private:
  // Visits this thread's summaries, and blank ones. Up to 196,608 tokens, all loads overlap.
  template <typename Visitor>
  __device__ void ForEach(Visitor visit) const {
    constexpr int kBatch = 3;
#pragma unroll 1
    for (int first = threadIdx.x; first < count_; first += kBatch * kThreads) {
      Summary batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = {kLowestRank, ~0U, kLowestRank};
        if (first + i * kThreads < count_) batch[i] = summaries_[first + i * kThreads];
      }
#pragma unroll
      for (const Summary& summary : batch) visit(summary);
    }
  }

  __device__ uint32_t ThreadMax(uint32_t Summary::* field) const {
    uint32_t rank = kLowestRank;
    ForEach([&](Summary slice) { rank = max(rank, slice.*field); });
    return rank;
  }

  Summary* summaries_;
  int count_;
};

// What every operation that has teams needs.
inline void PlanTeams(int rows, int vocabulary, ScratchSizes& sizes) {
  sizes.Need(kTeamCounters, LaunchRowsOf(rows));
  sizes.Need(kSummaries, LaunchRowsOf(rows) * SlicesOf(vocabulary));
}

}  // namespace bitsift::gpu::sampling
