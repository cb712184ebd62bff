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
  // Otherwise a block has one item.
  static constexpr bool kPersists = Tokens <= kMostSmallBatchTokens;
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

// A row block of a pass.
struct Item {
  int row_block;
  int pass;
};

// Some of a block's items, which it finishes together. Their tiles are laid end to end, and each
// team takes `share` of them. So a warp meets a barrier once a round, and not once an item.
struct Round {
  // Whether a team has tiles of the round's item with this number.
  __device__ bool Meet(int team, int item) const {
    return team * share < (item + 1) * item_tiles && item * item_tiles < (team + 1) * share;
  }

  int first_item;  // among the block's
  int items;
  int item_tiles;
  int share;
};

// A run of tiles that a team multiplies into one set of sums. It may be empty.
struct Segment : Item {
  int in_round;  // the item's number
  int first_tile;
  int tiles;
};

// Blocks take turns with the items.
__device__ inline Item ItemOfBlock(const MmaLaunch& launch, int index) {
  const unsigned item = blockIdx.x + index * gridDim.x;
  const int pass = item < launch.row_blocks ? 0 : item / launch.row_blocks;
  return {static_cast<int>(item) - pass * launch.row_blocks, pass};
}

// A team's segments, of which it has two in each round, as its share is no longer than an item. A
// last round of one item has one. But if the GEMM combines its passes, a block's items are all the
// passes of one row block, and they are one round for the teams of all the splits.
template <typename Tile>
class TeamSchedule {
 public:
  __device__ TeamSchedule(const Gemm& gemm, const MmaLaunch& launch)
      : gemm_(gemm), launch_(launch) {
    if (combines()) {
      items_ = PassCount(gemm, Tile::kTokens);
      const Round round = RoundAt(0);
      const int begin = team() * round.share;
      const int end = min(begin + round.share, items_ * gemm.tiles());
      // Even a team with no tiles has a part in finishing the block.
      count_ = begin < end ? (end - 1) / gemm.tiles() + 1 - begin / gemm.tiles() : 1;
    } else {
      const int items =
          gemm.passes.used != nullptr ? __ldcg(gemm.passes.used) * launch.row_blocks : launch.items;
      items_ = (items + gridDim.x - 1 - blockIdx.x) / gridDim.x;
      const int whole_rounds = items_ >> launch.round_bits;
      const int rest = items_ - (whole_rounds << launch.round_bits);
      count_ = Tile::kPersists ? 2 * whole_rounds + min(rest, 2) : items_;
    }
  }

  __device__ int count() const { return count_; }

  __device__ bool EndsRound(int segment) const {
    return segment + 1 == count_ || (!combines() && segment % 2 == 1);
  }

  // The round of a segment.
  __device__ Round RoundAt(int segment) const {
    if (combines()) {
      const unsigned teams = gridDim.y * Tile::kTeams;
      return {0, items_, gemm_.tiles(),
              static_cast<int>((items_ * gemm_.tiles() + teams - 1) / teams)};
    }
    const int first = (segment / 2) << launch_.round_bits;
    const int items = Tile::kPersists ? min(items_ - first, 1 << launch_.round_bits) : 1;
    const int tiles = min(launch_.block_tiles, gemm_.tiles() - first_tile());
    if (Tile::kPersists && launch_.keeps_items_whole) return {first, items, tiles, tiles};
    return {first, items, tiles, (items * tiles + Tile::kTeams - 1) / Tile::kTeams};
  }

  __device__ Segment operator[](int index) const {
    const Round round = RoundAt(index);
    const unsigned begin = team() * round.share;
    const int end = min(begin + round.share, round.items * round.item_tiles);
    const int item =
        (round.items == 1 ? 0 : begin / round.item_tiles) + (combines() ? index : index % 2);
    const int start = item * round.item_tiles;
    const int first = max(static_cast<int>(begin), start);
    return {combines() ? Item{static_cast<int>(blockIdx.x), item}
                       : ItemOfBlock(launch_, round.first_item + item),
            item, first_tile() + first - start, min(end, start + round.item_tiles) - first};
  }

 private:
  __device__ bool combines() const { return Tile::kPersists && gemm_.combines(); }
  __device__ int first_tile() const { return blockIdx.y * launch_.block_tiles; }
  __device__ int team() const {
    return (combines() ? blockIdx.y * Tile::kTeams : 0) + Place<Tile>().team;
  }

  const Gemm& gemm_;
  const MmaLaunch& launch_;
  int items_;
  int count_;
};

}  // namespace bitsift::gpu
