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
  const Cluster cluster(schedule.cluster);
  const int start = work.shared_tile * schedule.steps;
  const int first = start / schedule.share;
  const int last = (start + schedule.steps - 1) / schedule.share;
  // A cluster has two slots: for the tile in which its share starts, and for the next.
  const auto slot_of = [&](int other) {
    const int slot = 2 * (other * cluster.size + cluster.rank) + (other * schedule.share < start);
    return reinterpret_cast<Quad*>(schedule.workspace.sums) + slot * (Tokens / 8 * kThreads) +
           threadIdx.x;
  };
  const int tokens = LeadOf(pass) + pass.tokens;
  Quad* const own = slot_of(cluster.index());
#pragma unroll
  for (int i = 0; i < Tokens / 8; ++i) {
    if (8 * i < tokens) own[i * kThreads] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = 0;
  }

  // The barriers extend one thread's release and acquire to the warpgroup (PTX manual, causality).
  SyncWarpgroup();
  unsigned* const arrivals = schedule.workspace.arrivals +
                             2 * (first * cluster.size + cluster.rank) +
                             threadIdx.x / kWarpgroupThreads;
  const unsigned others = last - first;
  if (!AnyOfWarpgroup(threadIdx.x % kWarpgroupThreads == 0 &&
                      CountArrival(arrivals, others) == others))
    return false;
  // In their own order, so the result does not depend on who came last.
#pragma unroll 1
  for (int other = first; other <= last; ++other) {
    const Quad* const part = slot_of(other);
#pragma unroll
    for (int i = 0; i < Tokens / 8; ++i) {
      const Quad four = 8 * i < tokens ? __ldcg(part + i * kThreads) : Quad{};
      sums[i][0] += four.x;
      sums[i][1] += four.y;
      sums[i][2] += four.z;
      sums[i][3] += four.w;
    }
  }
  return true;
}

// A gate and its partner are in different warps, and a lane's sums are in different tokens. So they
// go through shared memory, a few tokens at a time, and a warp then finishes a token's 64 rows.
template <int Tokens>
class HopperEpilogue {
  static constexpr int kChunk = std::min(Tokens, 32);
  static constexpr int kWarps = kWarpgroupThreads / kWarpSize;

 public:
  // [token][side][pair][row]. The padding puts the tokens that a warp stores in different banks.
  using Chunk = float[kChunk][2 * kPairRows + 4];

  __device__ HopperEpilogue(const Gemm& gemm, const Pass& pass, Chunk& chunk)
      : gemm_(gemm), pass_(pass), chunk_(chunk) {}

  template <typename Sum>
  __device__ void Run(int first_pair, const StripSums<Tokens, Sum>& sums, float factor) const {
    const int pair = first_pair + threadIdx.x / kWarpgroupThreads * 2 + lane_ / kStripRows;
    const RowPair rows(gemm_, pair, lane_ % kStripRows, pass_);
#pragma unroll 1
    for (int start = 0; start < LeadOf(pass_) + pass_.tokens; start += kChunk) {
      // A lane fetches the scale of one of the chunk's tokens.
      const int first = start - LeadOf(pass_);
      const float scale =
          InPass(first + lane_) ? gemm_.operands.scales[pass_.first_token + first + lane_] : 0;
      SyncWarpgroup();
      Stage(sums, start);
      SyncWarpgroup();
      FinishChunk(rows, first, factor * scale);
    }
  }

 private:
  __device__ bool InPass(unsigned token) const { return token < pass_.tokens; }

  // Registers have no index at run time, so there is code for each chunk.
  template <typename Sum>
  __device__ void Stage(const StripSums<Tokens, Sum>& sums, int start) const {
    float* const to =
        &chunk_[lane_ % 4 * 2][warp_ % 2 * kPairRows + warp_ / 2 * kStripRows + lane_ / 4];
#pragma unroll
    for (int chunk = 0; chunk < Tokens / kChunk; ++chunk) {
      if (chunk * kChunk != start) continue;
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        const int token = i / 4 * 8 + i % 2;
        to[token * std::extent_v<Chunk, 1> + i / 2 % 2 * kHalfStrip] =
            static_cast<float>(sums[chunk * kChunk / 8 + i / 4][i % 4]);
      }
    }
  }

  // The warp's outputs are a block of NarrowRows, or else all past the last.
  __device__ void StoreNarrow(int token, int column, float value) const {
    const uint32_t peak = __reduce_max_sync(kAllLanes, __float_as_uint(fabsf(value)));
    if (column < 0) return;
    const TokenScale scale(__uint_as_float(peak), GemmType::k16Bit);
    const NarrowRows rows(gemm_.output, gemm_.tokens, gemm_.output_stride);
    const uint64_t index = token * gemm_.output_stride + column;
    rows.values[index] = __half_as_ushort(__float2half_rn(value * scale.inverse));
    if (lane_ == 0) rows.scales[index / NarrowRows::kBlock] = scale.scale;
  }

  // `first` is the chunk's first token in the pass.
  __device__ void FinishChunk(const RowPair& rows, int first, float lane_scale) const {
    const auto finish = [&](int index, auto with) {
      const float scale = __shfl_sync(kAllLanes, lane_scale, index);
      const float2 sums = {chunk_[index][lane_], chunk_[index][kPairRows + lane_]};
      if (InPass(first + index)) with(pass_.first_token + first + index, sums, scale);
    };
    if (RowPair::IsAffine(gemm_)) {
#pragma unroll 4
      for (int i = 0; i < kChunk; i += kWarps)
        finish(i + warp_, [&](auto... token) { rows.FinishAffine(gemm_, token...); });
    } else if (gemm_.narrows_output) {
#pragma unroll 2
      for (int i = 0; i < kChunk; i += kWarps) {
        finish(i + warp_, [&](int token, float2 sums, float scale) {
          StoreNarrow(token, rows.output_column(),
                      rows.Gate(gemm_.activation, sums, scale) * gemm_.scale);
        });
      }
    } else {
#pragma unroll 2
      for (int i = 0; i < kChunk; i += kWarps)
        finish(i + warp_, [&](auto... token) { rows.Finish(gemm_, token...); });
    }
  }

  const Gemm& gemm_;
  const Pass& pass_;
  Chunk& chunk_;
  const int lane_ = threadIdx.x % kWarpSize;
  const int warp_ = WarpIndex() % kWarps;
};

}  // namespace bitsift::gpu
