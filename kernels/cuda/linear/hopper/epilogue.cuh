// The end of an output tile in the Hopper GEMM, for one warpgroup and its two pairs of strips.
#pragma once

#include <algorithm>

#include "kernels/cuda/linear/hopper/tiles.cuh"
#include "kernels/cuda/linear/operands.cuh"

namespace bitsift::gpu {

// A warp's running sums, as Mma lays them out.
template <int Tokens, typename Sum>
using StripSums = Sum[Tokens / 8][4];

// Stream-K: leaves the sums of a part of a tile in the workspace. The last warpgroup to do so gets
// the sums of all the parts, and true.
template <int Tokens, typename Sum>
__device__ bool GatherParts(const HopperSchedule& schedule, const TileWork& work, const Pass& pass,
                            StripSums<Tokens, Sum>& sums) {
  using Quad = std::conditional_t<std::is_same_v<Sum, int>, int4, float4>;
  constexpr int kThreads = kHopperStrips * kWarpSize;
  const int start = work.shared_tile * schedule.steps;
  const int first = start / schedule.share;
  const int last = (start + schedule.steps - 1) / schedule.share;
  // A block has two slots: for the tile in which its share starts, and for the next.
  const auto slot_of = [&](int other) {
    const int slot = 2 * other + (other * schedule.share < start);
    return reinterpret_cast<Quad*>(schedule.workspace.sums) + slot * (Tokens / 8 * kThreads) +
           threadIdx.x;
  };
  const int tokens = LeadOf(pass) + pass.tokens;
  Quad* const own = slot_of(blockIdx.x);
#pragma unroll
  for (int i = 0; i < Tokens / 8; ++i) {
    if (8 * i < tokens) own[i * kThreads] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = 0;
  }

  // The barriers extend one thread's release and acquire to the warpgroup (PTX manual, causality).
  SyncWarpgroup();
  unsigned* const arrivals =
      schedule.workspace.arrivals + 2 * first + threadIdx.x / kWarpgroupThreads;
  const unsigned others = last - first;
  if (!AnyOfWarpgroup(threadIdx.x % kWarpgroupThreads == 0 &&
                      CountArrival(arrivals, others) == others))
    return false;
  // In their own order, so the result does not depend on who came last. Small parts are loaded
  // together, as each load is a wait for the L2 cache.
  constexpr int kAtOnce = Tokens <= 32 ? 4 : Tokens == 64 ? 2 : 1;
#pragma unroll 1
  for (int other = first; other <= last; other += kAtOnce) {
#pragma unroll
    for (int j = 0; j < kAtOnce * Tokens / 8; ++j) {
      const int part = other + j / (Tokens / 8);
      const int i = j % (Tokens / 8);
      const Quad four =
          8 * i < tokens && part <= last ? __ldcg(slot_of(part) + i * kThreads) : Quad{};
      sums[i][0] += four.x;
      sums[i][1] += four.y;
      sums[i][2] += four.z;
      sums[i][3] += four.w;
    }
  }
  return true;
}

// A gate and its partner are in different warps, and a lane's sums are in different tokens. So they
// go through shared memory, a few tokens at a time. A thread then finishes one token, for a quad of
// neighbouring rows in each of the four strips.
template <int Tokens>
class HopperEpilogue {
  static constexpr int kChunk = std::min(Tokens, 32);
  static constexpr int kWarps = kWarpgroupThreads / kWarpSize;

 public:
  // [token][side][pair][row]. The padding puts the tokens that a warp stores in different banks.
  using Chunk = float[kChunk][2 * kPairRows + 4];

  // `first_pair` is the block's.
  __device__ HopperEpilogue(const Gemm& gemm, const Pass& pass, int first_pair, Chunk& chunk)
      : gemm_(gemm),
        pass_(pass),
        first_pair_(first_pair + threadIdx.x / kWarpgroupThreads * 2),
        chunk_(chunk) {}

  template <typename Sum>
  __device__ void Run(const StripSums<Tokens, Sum>& sums, float factor) const {
    const float2 factors = LaneFactors();
    const Side sides[] = {SideAt(0), SideAt(1)};
    int token = own_token_ - LeadOf(pass_);
    float scale = ScaleOf(token);
#pragma unroll 1
    for (int start = 0; start < LeadOf(pass_) + pass_.tokens; start += kChunk, token += kChunk) {
      const float next_scale = ScaleOf(token + kChunk);
      SyncWarpgroup();
      Stage(sums, start, factors);
      SyncWarpgroup();
      if (own_token_ < kChunk) {
#pragma unroll 1
        for (int side = 0; side < (gemm_.gated ? 1 : 2); ++side)
          Finish(side, side == 0 ? sides[0] : sides[1], token, scale * factor);
      }
      scale = next_scale;
    }
  }

 private:
  // The thread's quads in the same side of both pairs.
  struct Side {
    int columns[2];  // of the output
    int counts[2];   // of rows that exist, which may be negative or more than four
  };
  using Values = float[8];

  __device__ bool InPass(unsigned token) const { return token < pass_.tokens; }

  __device__ float ScaleOf(int token) const {
    return InPass(token) ? gemm_.operands.scales[pass_.first_token + token] : 0;
  }

  // Of the rows whose sums the lane holds.
  __device__ float2 LaneFactors() const {
    const Strip strip = StripOf(gemm_, first_pair_ + warp_ / 2, warp_ % 2);
    const auto of_row = [&](int row) {
      return FactorOf(gemm_, gemm_.matrices[strip.matrix], strip.index * kStripRows + row,
                      OffsetOf(gemm_, pass_, warp_ % 2));
    };
    return {of_row(lane_ / 4), of_row(lane_ / 4 + kHalfStrip)};
  }

  __device__ Side SideAt(int side) const {
    Side result;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const Strip strip = StripOf(gemm_, first_pair_ + pair, side);
      const int row = strip.index * kStripRows + lane_ % 4 * 4;
      result.columns[pair] = strip.first_row + row;
      result.counts[pair] = strip.present ? gemm_.matrices[strip.matrix].rows - row : 0;
    }
    return result;
  }

  // Registers have no index at run time, so there is code for each chunk, found by bisection.
  template <int First = 0, int End = Tokens, typename Sum>
  __device__ void Stage(const StripSums<Tokens, Sum>& sums, int start, float2 factors) const {
    if constexpr (End - First > kChunk) {
      constexpr int kMiddle = (First + End) / 2;
      if (start < kMiddle) return Stage<First, kMiddle>(sums, start, factors);
      Stage<kMiddle, End>(sums, start, factors);
    } else {
      float* const to =
          &chunk_[lane_ % 4 * 2][warp_ % 2 * kPairRows + warp_ / 2 * kStripRows + lane_ / 4];
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        const int token = i / 4 * 8 + i % 2;
        to[token * std::extent_v<Chunk, 1> + i / 2 % 2 * kHalfStrip] =
            static_cast<float>(sums[First / 8 + i / 4][i % 4]) *
            (i / 2 % 2 == 0 ? factors.x : factors.y);
      }
    }
  }

  // Calls visit(value's index, its column) for the rows that exist.
  template <typename Visitor>
  __device__ static void ForEachRow(const Side& rows, Visitor visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i % 4 < rows.counts[i / 4]) visit(i, rows.columns[i / 4] + i % 4);
    }
  }

  // `first_bias` is what a column's bias lies past the column.
  __device__ void ReadAffine(int side, const Side& rows, int first_bias, float scale,
                             Values& values) const {
    Values biases = {};
    if (gemm_.bias != nullptr)
      ForEachRow(rows, [&](int i, int column) { biases[i] = gemm_.bias[first_bias + column]; });
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const float4 quad = reinterpret_cast<const float4*>(
          &chunk_[own_token_][side * kPairRows + pair * kStripRows])[lane_ % 4];
      const float sums[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) values[4 * pair + i] = fmaf(sums[i], scale, biases[4 * pair + i]);
    }
  }

  // `token` counts in the pass. All the lanes of a warp call it, even for tokens outside the pass.
  __device__ void Finish(int side, Side rows, int token, float scale) const {
    if (!InPass(token)) rows.counts[0] = rows.counts[1] = 0;
    const int64_t first = (pass_.first_token + token) * gemm_.output_stride;
    Values values;
    ReadAffine(side, rows, pass_.first_bias, scale, values);
    Activate(gemm_.activation, values);
    if (gemm_.gated || gemm_.ups != nullptr) {
      Values ups;
      ReadAffine(1, rows, pass_.first_bias + (gemm_.gated ? gemm_.matrices[0].rows : 0), scale,
                 ups);
      if (!gemm_.gated)
        ForEachRow(rows, [&](int i, int column) { ups[i] = gemm_.ups[first + column]; });
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= UpFactor(gemm_.activation, ups[i]);
    }
#pragma unroll
    for (float& value : values) value *= gemm_.scale;
    if (gemm_.narrows_output) return StoreNarrow(first, rows, values);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair)
      Store(gemm_.output + first + rows.columns[pair], rows.counts[pair], values + 4 * pair);
  }

  // An output has one writer, so adding in memory gives the same bits on every run.
  __device__ void Store(float* to, int count, const float* values) const {
    if (count >= 4 && reinterpret_cast<uintptr_t>(to) % sizeof(float4) == 0) {
      const float4 quad = {values[0], values[1], values[2], values[3]};
      if (gemm_.accumulate) return AddInMemory(reinterpret_cast<float4*>(to), quad);
      *reinterpret_cast<float4*>(to) = quad;
      return;
    }
#pragma unroll
    for (int i = 0; i < 4 && i < count; ++i) {
      if (gemm_.accumulate) {
        AddInMemory(to + i, values[i]);
      } else {
        to[i] = values[i];
      }
    }
  }

  // The outputs of four neighbouring lanes are a block of NarrowRows, or else all past the last.
  __device__ void StoreNarrow(int64_t first, const Side& rows, const Values& values) const {
    uint32_t peak = 0;
#pragma unroll
    for (const float value : values) peak = max(peak, __float_as_uint(fabsf(value)));
    const TokenScale scale(__uint_as_float(WarpReduce<4>(peak, Max())), GemmType::k16Bit);
    if (rows.counts[0] <= 0) return;
    const NarrowRows narrow(gemm_.output, gemm_.tokens, gemm_.output_stride);
    const uint64_t index = first + rows.columns[0];
    const auto two = [&](int i) {
      return NarrowPair(values[i] * scale.inverse, values[i + 1] * scale.inverse, false);
    };
    *reinterpret_cast<uint2*>(narrow.values + index) = {two(0), two(2)};
    *reinterpret_cast<uint2*>(narrow.values + index + kStripRows) = {two(4), two(6)};
    if (lane_ % 4 == 0) narrow.scales[index / NarrowRows::kBlock] = scale.scale;
  }

  const Gemm& gemm_;
  const Pass& pass_;
  const int first_pair_;
  Chunk& chunk_;
  const int lane_ = threadIdx.x % kWarpSize;
  const int warp_ = WarpIndex() % kWarps;
  // In a chunk. The two tokens that a quarter of a warp loads at once lie in different banks.
  const int own_token_ = 8 * warp_ + lane_ / 4 % 2 * 4 + lane_ / 8;
};

}  // namespace bitsift::gpu
