// How the kernels that use mma.sync divide a GEMM among blocks and warps.
//
// Weights are the 16-row operand of the matrix instruction and tokens the other one, so a single
// token wastes the least. A grid is [blocks][split-K parts].
#pragma once

#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/mma_launch.h"

namespace bitsift::gpu {

// The shape of a block tile. Each warp multiplies a pair of strips by all the block's tokens, a
// tile at each step. A team is kPairs warps with different rows, which share the operands that
// they load. Teams have different columns, which gives a short matrix more blocks.
template <int Tokens>
struct Tiling {
  static constexpr int kTokens = Tokens;
  static constexpr int kPairs = BlockPairs(Tokens);
  static constexpr int kTokenGroups = Tokens / kMmaTokens;
  static constexpr int kTeams = kBlockWarps / kPairs;
};

// A thread's place in its block. It is opaque, so that what follows from it is worked out where it
// is needed, and holds no register through the main loop.
template <typename Tile>
struct Place {
  unsigned thread = Opaque(threadIdx.x);
  int lane = thread % kWarpSize;
  int warp = thread / kWarpSize;
  int pair = warp % Tile::kPairs;
  int team = warp / Tile::kPairs;
};

// A run of tiles that a team multiplies into one set of sums. It may be empty.
struct Segment {
  int row_block;
  int pass;
  int first_tile;
  int tiles;
};

// A team's segments. Blocks take turns with the row blocks of all the passes, and a team has the
// same columns in each. If the GEMM combines its passes, a block has just one row block, and the
// tiles of all its passes are shared out evenly.
template <typename Tile>
class TeamSchedule {
 public:
  __device__ TeamSchedule(const Gemm& gemm, const MmaLaunch& launch)
      : gemm_(gemm), row_blocks_(launch.row_blocks) {
    const int team = blockIdx.y * Tile::kTeams + Place<Tile>().team;
    if (gemm.combines()) {
      const int passes = PassCount(gemm, Tile::kTokens);
      const int teams = gridDim.y * Tile::kTeams;
      const int share = (passes * gemm.tiles() + teams - 1) / teams;
      begin_ = team * share;
      end_ = min(begin_ + share, passes * gemm.tiles());
      first_pass_ = begin_ / gemm.tiles();
      count_ = begin_ < end_ ? (end_ - 1) / gemm.tiles() + 1 - first_pass_ : 0;
    } else {
      begin_ = team * launch.team_tiles;
      end_ = min(begin_ + launch.team_tiles, gemm.tiles());
      const int items =
          gemm.passes.used != nullptr ? __ldcg(gemm.passes.used) * row_blocks_ : launch.items;
      count_ = (items + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    }
  }

  __device__ int count() const { return count_; }

  __device__ Segment operator[](int index) const {
    if (gemm_.combines()) {
      const int start = (first_pass_ + index) * gemm_.tiles();
      const int first = max(begin_, start);
      return {static_cast<int>(blockIdx.x), first_pass_ + index, first - start,
              min(end_, start + gemm_.tiles()) - first};
    }
    const unsigned item = blockIdx.x + index * gridDim.x;
    const int pass = item < row_blocks_ ? 0 : item / row_blocks_;
    return {static_cast<int>(item) - pass * row_blocks_, pass, begin_, end_ - begin_};
  }

 private:
  const Gemm& gemm_;
  const int row_blocks_;
  int first_pass_ = 0;
  int begin_;
  int end_;
  int count_;
};

}  // namespace bitsift::gpu
