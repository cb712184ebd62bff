// 16 queries on the tensor cores: their operands, and their softmax over pages. A warp's lanes are
// along x, and a block's warps along y.
#pragma once

#include <climits>
#include <cmath>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {

// A lane has a quarter of rows g and g + 8 of the 16, as Mma lays them out.
__device__ inline int LaneRow(int row) { return 8 * row + threadIdx.x / 4; }

// Of a page's scales, those of this lane's slots 2t and 2t + 1 in a half of the page.
__device__ inline float2 LaneScales(const float* scales, int half) {
  return reinterpret_cast<const float2*>(scales)[4 * half + threadIdx.x % 4];
}

// SaturateToHalf for two numbers, in one instruction.
__device__ inline Pair SaturateToPair(float low, float high) {
  Pair pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A lane's scores for some pages, in units of log2.
template <int Pages>
struct Scores {
  // Adds the products over 16 elements, from an octet of a page's keys and its QueryOperand.
  __device__ void Add(int page, uint4 queries, uint4 keys) {
    const Pair operand[] = {queries.x, queries.y, queries.z, queries.w};
    Mma<__half>(operand, keys.x, keys.y, halves[2 * page]);
    Mma<__half>(operand, keys.z, keys.w, halves[2 * page + 1]);
  }

  // By those of 8-bit keys: [Pages][kPageTokens].
  __device__ void Scale(const float* scales) {
#pragma unroll
    for (int half = 0; half < 2 * Pages; ++half) {
      const float2 two = LaneScales(scales, half);
#pragma unroll
      for (int i = 0; i < 4; ++i) halves[half][i] *= i % 2 == 0 ? two.x : two.y;
    }
  }

  // Cap * tanh(score / cap), by way of an exponential, which is far shorter than tanhf. Its error
  // is a few roundings of the cap.
  __device__ void Cap(float natural_cap) {
    const float cap = natural_cap * kLog2E;
    const float rate = __fdividef(2, natural_cap);
#pragma unroll
    for (auto& half : halves) {
#pragma unroll
      for (float& score : half) score = cap - __fdividef(2 * cap, 1 + Exp2(score * rate));
    }
  }

  // Hides from each row the positions that follow its own, or have left its window. `start` is the
  // first position of the pages.
  __device__ void HideUnseen(int start, int window, const int (&positions)[2]) {
    // A later position is further back than any, once the distance is unsigned.
    const unsigned seen = window > 0 ? window : INT_MAX;
#pragma unroll
    for (int i = 0; i < 8 * Pages; ++i) {
      const unsigned distance = positions[i / 2 % 2] - start - threadIdx.x % 4 * 2;
      if (distance - (i / 4 * 8 + i % 2) >= seen) halves[i / 4][i % 4] = -INFINITY;
    }
  }

  // The sums of an Mma for each eight slots.
  float halves[2 * Pages][4] = {};
};

// A team is `Slices` neighbouring warps of a block's `Warps`, each with a slice of the same queries
// and page. This gives them all the sums of their scores, bit for bit the same.
template <int Slices, int Warps>
__device__ void AddTeamScores(Scores<1>& scores) {
  if constexpr (Slices > 1) {
    __shared__ float4 of_warps[Warps][2][kWarpSize];
    const int team = threadIdx.y / Slices;
    const auto wait_for_team = [team] { SyncTeam<Slices * kWarpSize, Warps / Slices>(team); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = scores.halves[half];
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
      scores.halves[half][0] = sum.x;
      scores.halves[half][1] = sum.y;
      scores.halves[half][2] = sum.z;
      scores.halves[half][3] = sum.w;
    }
    wait_for_team();
  }
}

// The softmax so far of 16 queries, with the sums of `Units` of their values.
template <int Units>
class OnlineSoftmax {
 public:
  // Turns scores into a first operand for each page, and shrinks the earlier sums if a peak has
  // risen.
  template <int Pages>
  __device__ void Weigh(const Scores<Pages>& scores, Pair (&weights)[Pages][4]) {
    float shrink[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float peak = peaks_[row];
#pragma unroll
      for (const auto& half : scores.halves)
        peak = max(peak, max(half[2 * row], half[2 * row + 1]));
      peak = WarpReduce<4>(peak, Max());
      const float origin = OriginOf(peak);
      shrink[row] = Exp2(peaks_[row] - origin);
      peaks_[row] = peak;
#pragma unroll
      for (int half = 0; half < 2 * Pages; ++half) {
        const float* two = &scores.halves[half][2 * row];
        weights[half / 2][half % 2 * 2 + row] =
            AsPair(__floats2half2_rn(Exp2(two[0] - origin), Exp2(two[1] - origin)));
      }
    }
    // A product with ones adds up the weights as they were rounded, across the lanes.
    constexpr Pair kOnes = 0x3C003C00;
    float added[4] = {};
#pragma unroll
    for (const auto& page : weights) Mma<__half>(page, kOnes, kOnes, added);
    if (!__all_sync(kAllLanes, shrink[0] == 1 && shrink[1] == 1)) {
#pragma unroll
      for (int i = 0; i < 16 * Units; ++i) sums_[i / 4][i % 4] *= shrink[i / 2 % 2];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      totals_[row] = fmaf(totals_[row], shrink[row], added[2 * row]);
  }

  // `values` are elements 16i to 16i + 15 of the page that has these weights.
  __device__ void Add(const Pair (&weights)[4], int i, uint4 values) {
    Mma<__half>(weights, values.x, values.y, sums_[2 * i]);
    Mma<__half>(weights, values.z, values.w, sums_[2 * i + 1]);
  }

  // Stores the first `rows` rows, as a slice from element `first` of values that have `size`.
  // begin(row, peak and total, whether this lane is the first of all that have the row) gives a
  // QueryResult.
  template <typename Begin>
  __device__ void Store(int rows, int first, int size, Begin begin) const {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (LaneRow(row) >= rows) continue;
      const auto [values, factor] =
          begin(LaneRow(row), float2{peaks_[row], totals_[row]}, first + t == 0);
#pragma unroll
      for (int i = 0; i < 4 * Units; ++i) {
        if (first + 8 * i < size) {
          StoreTwo({sums_[i][2 * row] * factor, sums_[i][2 * row + 1] * factor},
                   values + first + 8 * i + 2 * t);
        }
      }
    }
  }

 private:
  __device__ static void StoreTwo(float2 two, float* to) { *reinterpret_cast<float2*>(to) = two; }
  __device__ static void StoreTwo(float2 two, __half* to) {
    *reinterpret_cast<__half2*>(to) = __float22half2_rn(two);
  }

  float peaks_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};
  float sums_[4 * Units][4] = {};
};

// A lane's eight elements of each unit of a query from `first` on, times `factor`.
// There are zeros from `size` on. The query's row need not be aligned.
template <int Units>
__device__ void LoadOctets(const float* query, int first, int size, float factor, uint4* octets) {
  first += threadIdx.x % 4 * 8;
  float4 quads[2 * Units] = {};
  const auto load_all = [&](auto load) {
#pragma unroll
    for (int i = 0; i < 2 * Units; ++i) {
      const int element = first + i / 2 * kHeadUnit;
      if (element < size) quads[i] = load(query + element + i % 2 * 4);
    }
  };
  if (reinterpret_cast<uintptr_t>(query) % sizeof(float4) == 0) {
    load_all([](const float* from) { return *reinterpret_cast<const float4*>(from); });
  } else {
    load_all([](const float* from) { return float4{from[0], from[1], from[2], from[3]}; });
  }
  const auto narrow = [factor](float a, float b) { return SaturateToPair(a * factor, b * factor); };
#pragma unroll
  for (int unit = 0; unit < Units; ++unit) {
    const float4 a = quads[2 * unit];
    const float4 b = quads[2 * unit + 1];
    octets[unit] = {narrow(a.x, a.y), narrow(a.z, a.w), narrow(b.x, b.y), narrow(b.z, b.w)};
  }
}

// What octet i of the keys is multiplied by, from the octets of a lane's two rows.
template <int Units>
__device__ uint4 QueryOperand(const uint4 (&octets)[2][Units], int i) {
  const uint4 upper = octets[0][i / 2];
  const uint4 lower = octets[1][i / 2];
  return i % 2 == 0 ? uint4{upper.x, lower.x, upper.y, lower.y}
                    : uint4{upper.z, lower.z, upper.w, lower.w};
}

}  // namespace bitsift::gpu
