// A tile of 16 queries on the tensor cores: its operands, and its softmax over pages. A warp's
// lanes are along x, and a block's warps along y.
#pragma once

#include <climits>
#include <cmath>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {

inline constexpr int kMostAttentionWarps = 8;  // in a block

// One of the two queries that a lane has a share of.
struct Query {
  int token;
  int head;
  int position;
  bool present;  // if not, the others repeat the tile's last query
};

// A tile's softmax so far. A lane has a quarter of rows g and g + 8, as Mma lays them out.
template <int Units>
class OnlineSoftmax {
 public:
  // Turns a page's scores into weights, and shrinks the earlier sums if a peak has risen.
  __device__ void Weigh(const float (&scores)[2][4], Pair (&weights)[4]) {
    float shrink[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float* early = &scores[0][2 * row];
      const float* late = &scores[1][2 * row];
      const float own_peak = max(max(early[0], early[1]), max(late[0], late[1]));
      const float peak = max(peaks_[row], WarpReduce<4>(own_peak, Max()));
      // A query that has seen nothing yet must not compute infinity minus infinity.
      const float origin = peak == -INFINITY ? 0 : peak;
      shrink[row] = __expf(peaks_[row] - origin);
      peaks_[row] = peak;
      weights[row] =
          AsPair(__floats2half2_rn(__expf(early[0] - origin), __expf(early[1] - origin)));
      weights[2 + row] =
          AsPair(__floats2half2_rn(__expf(late[0] - origin), __expf(late[1] - origin)));
    }
    if (__all_sync(kAllLanes, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      totals_[i] *= shrink[i / 2];
#pragma unroll
      for (auto& sums : sums_) sums[i] *= shrink[i / 2];
    }
  }

  // values_of(i) gives elements 16i to 16i + 15 of the page's values.
  template <typename Values>
  __device__ void Add(const Pair (&weights)[4], Values values_of) {
    // A product with ones adds up the weights as they were rounded, across the lanes.
    constexpr Pair kOnes = 0x3C003C00;
    Mma<__half>(weights, kOnes, kOnes, totals_);
#pragma unroll
    for (int i = 0; i < 2 * Units; ++i) {
      const uint4 values = values_of(i);
      Mma<__half>(weights, values.x, values.y, sums_[2 * i]);
      Mma<__half>(weights, values.z, values.w, sums_[2 * i + 1]);
    }
  }

  // Stores a slice, from element `first`, of values that have `size`. begin(query, peak and total,
  // whether this lane is the first of all that have the query) gives a QueryResult.
  template <typename Begin>
  __device__ void Store(int first, int size, const Query (&queries)[2], Begin begin) const {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!queries[row].present) continue;
      const auto [values, factor] =
          begin(queries[row], float2{peaks_[row], totals_[2 * row]}, first + t == 0);
#pragma unroll
      for (int i = 0; i < 4 * Units; ++i) {
        if (first + 8 * i >= size) break;
        StoreTwo({sums_[i][2 * row] * factor, sums_[i][2 * row + 1] * factor},
                 values + first + 8 * i + 2 * t);
      }
    }
  }

 private:
  __device__ static void StoreTwo(float2 two, float* to) { *reinterpret_cast<float2*>(to) = two; }
  __device__ static void StoreTwo(float2 two, __half* to) {
    *reinterpret_cast<__half2*>(to) = __float22half2_rn(two);
  }

  float peaks_[2] = {-INFINITY, -INFINITY};
  float totals_[4] = {};
  float sums_[4 * Units][4] = {};
};

// Hides from each query the positions of a page that follow it, or have left its window.
__device__ inline void HideUnseen(int start, int window, const Query (&queries)[2],
                                  float (&scores)[2][4]) {
  // A later position is further back than any, once the distance is unsigned.
  const unsigned seen = window > 0 ? window : INT_MAX;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned position = start + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (queries[i / 2 % 2].position - position >= seen) scores[i / 4][i % 4] = -INFINITY;
  }
}

// A team is `Slices` neighbouring warps, each with a slice of the same queries and page. This gives
// them all the sums of their scores, bit for bit the same.
template <int Slices>
__device__ void AddTeamScores(float (&scores)[2][4]) {
  if constexpr (Slices > 1) {
    __shared__ float4 of_warps[kMostAttentionWarps][2][kWarpSize];
    const int team = threadIdx.y / Slices;
    const auto wait_for_team = [team] {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(Slices * kWarpSize) : "memory");
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = scores[half];
      of_warps[threadIdx.y][half][threadIdx.x] = {own[0], own[1], own[2], own[3]};
    }
    wait_for_team();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4 sum = of_warps[team * Slices][half][threadIdx.x];
#pragma unroll
      for (int slice = 1; slice < Slices; ++slice) {
        const float4 other = of_warps[team * Slices + slice][half][threadIdx.x];
        sum = {sum.x + other.x, sum.y + other.y, sum.z + other.z, sum.w + other.w};
      }
      scores[half][0] = sum.x;
      scores[half][1] = sum.y;
      scores[half][2] = sum.z;
      scores[half][3] = sum.w;
    }
    wait_for_team();
  }
}

// A lane's eight elements of the unit of a query that starts at `first`, with zeros from `size` on.
__device__ inline uint4 LoadOctet(const float* query, int first, int size) {
  first += threadIdx.x % 4 * 8;
  if (first >= size) return {};
  const auto narrow = [](float a, float b) {
    return AsPair({SaturateToHalf(a), SaturateToHalf(b)});
  };
  const float4 a = LoadQueryQuad(query + first);
  const float4 b = LoadQueryQuad(query + first + 4);
  return {narrow(a.x, a.y), narrow(a.z, a.w), narrow(b.x, b.y), narrow(b.z, b.w)};
}

// The queries of a sequence that share a KV head are numbered by token, then by head, and cut into
// tiles of `size`. Sequence s has the tiles from First(run_starts[s], s) on. That leaves each
// sequence enough of them and at most one to spare, and needs no table.
struct QueryTiling {
  constexpr int First(int tokens_before, int sequence) const {
    return tokens_before * group / size + sequence;
  }
  constexpr int Count(const Batch& batch) const { return First(batch.tokens, batch.sequences); }

  int group;
  int size;
};

// One of those tiles. The whole warp must make it.
class QueryTile {
 public:
  __device__ QueryTile(const Batch& batch, QueryTiling tiling, int tile) : group_(tiling.group) {
    int started = 0;
    for (int i = threadIdx.x; i < batch.sequences; i += kWarpSize)
      started += tiling.First(batch.run_starts[i], i) <= tile ? 1 : 0;
    sequence_ = __reduce_add_sync(kAllLanes, started) - 1;
    first_token_ = batch.run_starts[sequence_];
    first_position_ = batch.positions[first_token_];
    first_ = (tile - tiling.First(first_token_, sequence_)) * tiling.size;
    last_ =
        min(first_ + tiling.size, (batch.run_starts[sequence_ + 1] - first_token_) * group_) - 1;
  }

  __device__ bool empty() const { return first_ > last_; }
  __device__ int sequence() const { return sequence_; }
  __device__ int first_position() const { return first_position_ + first_ / group_; }
  __device__ int last_position() const { return first_position_ + last_ / group_; }

  // With its head counted from `first_head`.
  __device__ Query At(int index, int first_head) const {
    const int query = min(first_ + index, last_);
    return {first_token_ + query / group_, first_head + query % group_,
            first_position_ + query / group_, first_ + index <= last_};
  }

 private:
  int group_;
  int sequence_;
  int first_token_;
  int first_position_;  // of the run
  int first_;
  int last_;
};

struct PageRange {
  int begin;
  int end;
  int stride;
};

// The share of pages `first` to `last` that one of `count` parts takes, as in SplitKv.
__device__ inline PageRange PagesOfPart(int first, int last, int part, int count,
                                        bool interleaved) {
  if (interleaved) return {first + (part + count - first % count) % count, last + 1, count};
  const Span span(first, last, part, count);
  return {span.begin, span.end, 1};
}

}  // namespace bitsift::gpu
