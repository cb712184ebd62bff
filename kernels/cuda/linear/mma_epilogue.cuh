// The end of a block tile in the kernels that use mma.sync: the sums of a block's teams, and then
// those of the blocks of split-K, are added up and become outputs.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear/mma_schedule.cuh"

namespace bitsift::gpu {

// A warp's running sums, as Mma lays them out.
template <typename Tile, typename Sum = float>
using Sums = Sum[2][Tile::kTokenGroups][4];

// What a thread finishes in a round: a RowPair of one item, for some tokens of its pass.
struct alignas(16) FinishPlan {
  RowPair rows;
  int first_token = 0;
  int tokens = 0;
};
static_assert(sizeof(FinishPlan) == kFinishPlanBytes);

template <typename Tile>
class MmaEpilogue {
 public:
  // `resident_scale` is what resident operands were divided by.
  __device__ MmaEpilogue(const Gemm& gemm, const MmaLaunch& launch, float resident_scale = 0)
      : gemm_(gemm), launch_(launch), resident_scale_(resident_scale) {}

  // Leaves a warp's sums of a segment, times a factor, for Finish.
  template <typename Sum>
  __device__ void Share(const Sums<Tile, Sum>& sums, float factor, const Segment& segment) const {
    const int warp = place_.warp + segment.in_round * Tile::kPairs;
    ForEachToken(launch_.held_tokens, [&](int token, int group, int i) {
      float* to = OfWarp(warp, token) + place_.lane / 4;
#pragma unroll
      for (int half = 0; half < 4; ++half)
        to[half * kHalfStrip] = factor * sums[half / 2][group][half % 2 * 2 + i];
    });
  }

  // In place of Share, for a GEMM that combines its passes: Clear, and then Combine for each
  // segment, which adds its weighted results to those of the tokens that they belong to.
  __device__ void Clear() const {
    for (int token = 0; token < gemm_.combine.tokens; ++token)
      OfWarp(place_.warp, token)[place_.lane] = 0;
  }

  __device__ void Combine(const Sums<Tile>& sums, float factor, const Segment& segment) const {
    const Pass pass = PassAt(gemm_, segment.pass, Tile::kTokens);
    const int pair = segment.row_block * Tile::kPairs + place_.pair;
    const int g = place_.lane / 4;
    const RowPair rows[] = {{gemm_, pair, g, pass}, {gemm_, pair, g + kHalfStrip, pass}};
    // A token has other lanes in other passes.
    __syncwarp();
    ForEachToken(pass.tokens, [&](int token, int group, int i) {
      const int index = pass.first_token + token;
      const float weight = gemm_.combine.weights[index];
      float* to = OfWarp(place_.warp, gemm_.combine.targets[index]) + g;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 own = {sums[0][group][2 * half + i], sums[1][group][2 * half + i]};
        const float2 result =
            rows[half].Affine(own, factor * ScaleOf(index), segment.first_tile == 0);
        to[half * kHalfStrip] += weight * result.x;
        to[half * kHalfStrip + kStripRows] += weight * result.y;
      }
    });
  }

  // Comes before a round's sums are made, and for the first round before earlier kernels end.
  __device__ void PlanAhead(const Round& round) const {
    if (PlansAhead(Tile::kTokens) && place_.thread < (kTokenSums << ItemBits(round)))
      plans()[place_.thread] = Plan(round);
  }

  // For the whole block.
  __device__ void Finish(const Round& round) const {
    const int item_bits = ItemBits(round);
    const int in_round = OwnItem(round);
    const int first_token = (place_.thread / kTokenSums) >> item_bits;
    const int token_stride = (kBlockThreads / kTokenSums) >> item_bits;
    FinishPlan plan;
    if constexpr (!PlansAhead(Tile::kTokens)) plan = Plan(round);
    __syncthreads();
    if constexpr (PlansAhead(Tile::kTokens))
      plan = plans()[in_round * kTokenSums + place_.thread % kTokenSums];
    const auto of_block = [&](int token) {
      return OfBlock(in_round, token,
                     [&](int team) { return combined() || round.Meet(team, in_round); });
    };
    if (first_token >= plan.tokens && gridDim.y == 1) return;

    // With split-K, a block has only one item.
    float2* const of_splits = reinterpret_cast<float2*>(launch_.workspace.sums) +
                              blockIdx.x * gridDim.y * kBlockSums + pair_ * kStripRows + row_;
    if (gridDim.y > 1) {
#pragma unroll 1
      for (int token = first_token; token < plan.tokens; token += token_stride)
        of_splits[blockIdx.y * kBlockSums + token * kTokenSums] = of_block(token);
      if (!ArrivesLast(launch_.workspace.arrivals + blockIdx.x, gridDim.y)) return;
    }
#pragma unroll 1
    for (int first = first_token; first < plan.tokens; first += kBatch * token_stride) {
      const auto for_batch = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i == 0 || first + i * token_stride < plan.tokens) visit(i, first + i * token_stride);
        }
      };
      float own_scales[kBatch];
      float2 totals[kBatch] = {};
      for_batch([&](int i, int token) {
        own_scales[i] = combined() ? 1 : ScaleOf(plan.first_token + token);
        if (gridDim.y == 1) totals[i] = of_block(token);
      });
      // The splits are added in their own order, so the result does not depend on who came last.
#pragma unroll 2
      for (int split = 0; split < gridDim.y && gridDim.y > 1; ++split) {
        for_batch([&](int i, int token) {
          const float2 part = __ldcg(of_splits + split * kBlockSums + token * kTokenSums);
          totals[i] = {totals[i].x + part.x, totals[i].y + part.y};
        });
      }
      for_batch([&](int i, int token) {
        plan.rows.Finish(gemm_, plan.first_token + token, totals[i], own_scales[i]);
        if (Tile::kTokens <= kMostSmallBatchTokens && gemm_.leaders != nullptr)
          plan.rows.NominateRows(gemm_, plan.first_token + token, totals[i], own_scales[i]);
      });
    }
  }

 private:
  static constexpr int kTokenSums = Tile::kPairs * kStripRows;
  static constexpr int kBlockSums = Tile::kTokens * kTokenSums;
  // Tokens whose loads are in flight together.
  static constexpr int kBatch = Tile::kTokens > 16 ? 4 : 1;

  __device__ bool combined() const { return Tile::kPersists && gemm_.combines(); }

  // The threads are dealt to 2^bits items.
  __device__ int ItemBits(const Round& round) const {
    return combined() || !Tile::kPersists ? 0 : 32 - __clz(round.items - 1);
  }

  __device__ int OwnItem(const Round& round) const {
    return (place_.thread / kTokenSums) & ((1 << ItemBits(round)) - 1);
  }

  __device__ FinishPlan Plan(const Round& round) const {
    if (OwnItem(round) >= round.items && !combined()) return {};
    const Item item = combined() ? Item{static_cast<int>(blockIdx.x)}
                                 : ItemOfBlock(launch_, round.first_item + OwnItem(round));
    const Pass pass =
        combined() ? Pass{0, gemm_.combine.tokens} : PassAt(gemm_, item.pass, Tile::kTokens);
    return {{gemm_, item.row_block * Tile::kPairs + pair_, row_, pass, combined()},
            pass.first_token,
            pass.tokens};
  }

  __device__ FinishPlan* plans() const {
    return reinterpret_cast<FinishPlan*>(DynamicShared() + launch_.plans_start);
  }

  // Calls visit(token, group, i) for the lane's tokens below `end`, whose sums are [group][i] for
  // row g, and [group][2 + i] for row g + 8.
  template <typename Visitor>
  __device__ void ForEachToken(int end, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kTokenGroups; ++i) {
      const int token = i / 2 * kMmaTokens + place_.lane % 4 * 2 + i % 2;
      if (token < end) visit(token, i / 2, i % 2);
    }
  }

  __device__ float ScaleOf(int token) const {
    return gemm_.preparer == Preparer::kEveryBlock ? resident_scale_ : gemm_.operands.scales[token];
  }

  __device__ float* OfWarp(int warp, int token) const {
    return reinterpret_cast<float*>(
        DynamicShared() +
        (launch_.sums_start + warp * launch_.warp_sum_bytes + token * kTokenSumFloats * 4));
  }

  // A team's sums of an item are in the place of the team `in_round` further on, which no other
  // segment of the round takes.
  template <typename Filter>
  __device__ float2 OfBlock(int in_round, int token, Filter has_sums) const {
    const uint32_t first =
        Opaque(SharedAddress(OfWarp(in_round * Tile::kPairs + pair_, token) + row_));
    float2 total = {};
#pragma unroll
    for (int team = 0; team < Tile::kTeams; ++team) {
      if (!has_sums(team)) continue;
      const float* of_warp =
          AtSharedAddress<float>(first + team * Tile::kPairs * launch_.warp_sum_bytes);
      total = {total.x + of_warp[0], total.y + of_warp[kStripRows]};
    }
    return total;
  }

  const Gemm& gemm_;
  const MmaLaunch& launch_;
  const float resident_scale_;
  const Place<Tile> place_;
  const int row_ = place_.thread % kStripRows;
  const int pair_ = place_.thread / kStripRows % Tile::kPairs;
};

}  // namespace bitsift::gpu
