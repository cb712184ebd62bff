// What the fused GEMM kernels share: the tile of a thread block, the epilogue, and the launch.
//
// Weights are the 16-row operand of the matrix instruction and tokens the other one, so a single
// token wastes the least. A grid is [pairs / Tile::kPairs][split-K parts][passes].
#pragma once

#include <algorithm>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/linear/epilogue.cuh"

namespace bitsift::gpu {

inline constexpr int kBlockWarps = 8;
inline constexpr int kBlockThreads = kBlockWarps * kWarpSize;
inline constexpr int kMmaTokens = 8;

// The shape of a block tile. Each warp multiplies a pair of strips by all the block's tokens, a
// tile at each step. Warps either take different pairs, and share the operands that they load, or
// different columns, which gives a short matrix more blocks.
template <int Tokens, int Pairs>
struct Tiling {
  static constexpr int kTokens = Tokens;
  static constexpr int kPairs = Pairs;
  static constexpr int kTokenGroups = Tokens / kMmaTokens;
  static constexpr int kStepTiles = kBlockWarps / Pairs;
};

// A thread's place in its block.
template <typename Tile>
struct Place {
  int lane = threadIdx.x % kWarpSize;
  int warp = threadIdx.x / kWarpSize;
  int pair = warp % Tile::kPairs;
  int tile = warp / Tile::kPairs;
};

// The tokens and columns that this block takes.
template <typename Tile>
struct BlockTile {
  __device__ BlockTile(const Gemm& gemm, int split_tiles)
      : first_tile(blockIdx.y * split_tiles), tiles(min(split_tiles, gemm.tiles() - first_tile)) {
    const int next = blockIdx.z * Tile::kTokens;
    pass = gemm.passes.list != nullptr ? gemm.passes.list[blockIdx.z]
                                       : Pass{next, min(gemm.tokens - next, Tile::kTokens)};
  }

  int first_tile;
  int tiles;
  Pass pass;
};

// A thread's place in every stage, given the one in the first. A stage is named by its offset.
template <typename T>
class StageSlot {
 public:
  __device__ explicit StageSlot(T* in_first_stage)
      : address_(Opaque<uint32_t>(__cvta_generic_to_shared(in_first_stage))) {}

  __device__ T* In(uint32_t stage) const {
    return static_cast<T*>(__cvta_shared_to_generic(address_ + stage));
  }

 private:
  uint32_t address_;
};

// A warp's running sums, as Mma lays them out.
template <typename Tile, typename Sum = float>
using Sums = Sum[2][Tile::kTokenGroups][4];

// The padding of a token puts the four that a warp stores at once in different banks, and that of
// a warp does the same for the two warps' sums that it loads at once.
template <typename Tile>
struct WarpSums {
  float of_token[Tile::kTokens][kPairRows + 4];
  float padding[kStripRows];
};

template <typename Tile>
using SharedSums = WarpSums<Tile>[kBlockWarps];

// Reduces the sums of a block's warps, and then those of the blocks of split-K, and writes the
// outputs. A thread takes a RowPair, for every kTokenStride-th token.
template <typename Tile>
class Epilogue {
 public:
  __device__ Epilogue(const Gemm& gemm, const Pass& pass) : gemm_(gemm), pass_(pass) {
    if (first_token_ < pass.tokens)
      rows_ = RowPair(gemm, blockIdx.x * Tile::kPairs + pair_, row_, pass);
  }

  // `shared` may lie where the stages were. `scales` are the tokens'.
  template <typename Sum>
  __device__ void Run(const Sums<Tile, Sum>& sums, SharedSums<Tile>& shared, const float* scales,
                      const SplitKWorkspace& workspace) const {
    ShareSums(sums, shared);
    const auto of_block = [&](int token) {
      float2 total = {};
#pragma unroll
      for (int tile = 0; tile < Tile::kStepTiles; ++tile) {
        const float* of_warp = shared[tile * Tile::kPairs + pair_].of_token[token];
        total = {total.x + of_warp[row_], total.y + of_warp[kStripRows + row_]};
      }
      return total;
    };
    const int outputs = blockIdx.z * gridDim.x + blockIdx.x;
    float2* const of_splits = reinterpret_cast<float2*>(workspace.sums) +
                              outputs * gridDim.y * kBlockSums + pair_ * kStripRows + row_;
    if (gridDim.y > 1) {
#pragma unroll 1
      for (int token = first_token_; token < pass_.tokens; token += kTokenStride)
        of_splits[blockIdx.y * kBlockSums + token * kTokenSums] = of_block(token);
      if (!ArrivesLast(workspace.arrivals + outputs, gridDim.y)) return;
    }

#pragma unroll 1
    for (int first = first_token_; first < pass_.tokens; first += kBatch * kTokenStride) {
      RowPair::Fetched fetched[kBatch];
      float2 totals[kBatch] = {};
      ForBatch(first, [&](int i, int token) {
        fetched[i] = rows_.Fetch(gemm_, scales, pass_.first_token + token);
        if (gridDim.y == 1) totals[i] = of_block(token);
      });
      // The splits are added in their own order, so the result does not depend on who came last.
#pragma unroll 2
      for (int split = 0; split < gridDim.y && gridDim.y > 1; ++split) {
        ForBatch(first, [&](int i, int token) {
          const float2 part = __ldcg(of_splits + split * kBlockSums + token * kTokenSums);
          totals[i] = {totals[i].x + part.x, totals[i].y + part.y};
        });
      }
      ForBatch(first, [&](int i, int token) {
        rows_.Finish(gemm_, pass_.first_token + token, totals[i], fetched[i]);
      });
    }
  }

 private:
  static constexpr int kTokenSums = Tile::kPairs * kStripRows;
  static constexpr int kBlockSums = Tile::kTokens * kTokenSums;
  static constexpr int kTokenStride = kBlockThreads / kTokenSums;
  // Tokens whose loads are in flight together.
  static constexpr int kBatch = std::clamp(Tile::kTokens / kTokenStride, 1, 8);

  template <typename Visitor>
  __device__ void ForBatch(int first, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i == 0 || first + i * kTokenStride < pass_.tokens) visit(i, first + i * kTokenStride);
    }
  }

  template <typename Sum>
  __device__ static void ShareSums(const Sums<Tile, Sum>& sums, SharedSums<Tile>& shared) {
    const Place<Tile> place;
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int group = 0; group < Tile::kTokenGroups; ++group) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int token = group * kMmaTokens + place.lane % 4 * 2 + i % 2;
          const int row = side * kStripRows + i / 2 * kHalfStrip + place.lane / 4;
          shared[place.warp].of_token[token][row] = static_cast<float>(sums[side][group][i]);
        }
      }
    }
    __syncthreads();
  }

  const Gemm& gemm_;
  const Pass& pass_;
  const int row_ = threadIdx.x % kStripRows;
  const int pair_ = threadIdx.x / kStripRows % Tile::kPairs;
  const int first_token_ = threadIdx.x / kTokenSums;
  RowPair rows_;
};

using GemmEntry = void(Gemm gemm, int split_tiles, SplitKWorkspace workspace);

template <typename Tile>
void LaunchBlocks(const Queue& queue, GemmEntry* kernel, size_t shared_bytes, const Gemm& gemm,
                  const SplitKWorkspace& workspace) {
  const bool has_passes = gemm.passes.list != nullptr;
  dim3 grid(CeilDiv(gemm.pairs, Tile::kPairs), 1,
            has_passes ? gemm.passes.count : CeilDiv(gemm.tokens, Tile::kTokens));
  static_assert(Tile::kPairs <= 4, "the split-K workspace has room for no more");
  const int steps = CeilDiv(gemm.tiles(), Tile::kStepTiles);
  const int split_steps = ChooseSplitSteps(
      queue, gemm.choice.kernel,
      {.blocks = int64_t{grid.x} * grid.z,
       .steps = steps,
       .most_blocks = SplitKFloats(queue, gemm.tokens) / (Tile::kTokens * Tile::kPairs * kPairRows),
       .has_passes = has_passes});
  grid.y = CeilDiv(steps, split_steps);
  // Which weights a pass reads is known only once the kernels before it have ended.
  Launch(queue, {grid, dim3(kBlockThreads), shared_bytes, !has_passes}, kernel, gemm,
         split_steps * Tile::kStepTiles, workspace);
}

}  // namespace bitsift::gpu
