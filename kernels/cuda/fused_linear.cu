// The fused product: packed weights stream through shared memory, are decoded in registers, and
// go straight into the tensor cores. Weights are the 16-row operand and tokens the 8-column one,
// so a single token wastes the least.

#include <algorithm>

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/product.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMmaTokens = 8;
constexpr int kTileOctets = kTileColumns / kOctet;
constexpr int kSharedBytes = 99 << 10;  // the most that sm_86 and sm_89 give a block

// A block's share of a product. Each warp multiplies a pair of strips by all the block's tokens, a
// tile at each step. Warps either take different pairs, and share the operands that they load, or
// different columns, which gives a short matrix more blocks.
template <int Tokens, int Pairs>
struct Tiling {
  static constexpr int kTokens = Tokens;
  static constexpr int kPairs = Pairs;
  static constexpr int kTokenGroups = Tokens / kMmaTokens;
  static constexpr int kStepTiles = kWarps / Pairs;
  // At the end a thread takes a RowPair, for every kTokenStride-th token.
  static constexpr int kTokenStride = kThreads / (Pairs * kStripRows);
};

template <typename Visitor>
void WithTiling(int tokens, Visitor visit) {
  if (tokens <= 8) return visit(Tiling<8, 1>());
  if (tokens <= 16) return visit(Tiling<16, 2>());
  if (tokens <= 32) return visit(Tiling<32, 4>());
  return visit(Tiling<64, 4>());
}

// What a block reads in one step.
template <typename Decoder, typename Tile>
struct Stage {
  uint4 codes[kWarps][2][Decoder::kTileLoads][kWarpSize];
  Pair scales[kWarps][kHalfStrip][2][kTileUnits];
  // Odd tokens have their two units swapped, so that a load of two tokens' units uses all banks.
  uint4 operands[Tile::kStepTiles][Tile::kTokens][kTileOctets];
};

template <typename Decoder, typename Tile>
union Shared {
  static constexpr int kStages = std::min<int>(kSharedBytes / sizeof(Stage<Decoder, Tile>), 5);
  static_assert(kStages >= 2);

  Stage<Decoder, Tile> stages[kStages];
  // The padding puts the four tokens that a warp stores at once in different banks.
  float sums[kWarps][Tile::kTokens][kPairRows + 4];
};

// A thread's place in its block.
template <typename Tile>
struct Place {
  int lane = threadIdx.x % kWarpSize;
  int warp = threadIdx.x / kWarpSize;
  int pair = warp % Tile::kPairs;
  int tile = warp / Tile::kPairs;
  int first_token = blockIdx.z * Tile::kTokens;
};

// Copies a warp's tiles into stages, one after the other.
template <typename Decoder, typename Tile>
class Loader {
 public:
  __device__ Loader(const Product& product, Place<Tile> place, int first_tile, int end_tile)
      : place_(place),
        tile_(first_tile),
        end_tile_(end_tile),
        group_reciprocal_(product.matrices[0].group_reciprocal) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(product, blockIdx.x * Tile::kPairs + place.pair, side);
      const PackedMatrix& matrix = product.matrices[strip.matrix];
      codes_[side] = TileCodes<Decoder>(matrix, strip.index, 0) + place.lane;
      if (side == place.lane / 2 % 2) scales_ = GroupScales(matrix, strip.index, 0, place.lane / 4);
    }
    token_ = place.pair * kCopyTokens + place.lane / kTileOctets;
    tokens_ = product.tokens - place.first_token;
    token_octets_ = product.tiles() * kTileOctets;
    operands_ = reinterpret_cast<const uint4*>(product.operands.values) +
                int64_t{place.first_token + token_} * token_octets_ + place.lane % kTileOctets;
  }

  __device__ void LoadNext(Stage<Decoder, Tile>& stage) {
    if (tile_ < end_tile_) {
      LoadWeights(stage);
      LoadOperands(stage);
    }
    CommitCopies();
    tile_ += Tile::kStepTiles;
  }

 private:
  static constexpr int kCopyTokens = kWarpSize / kTileOctets;

  __device__ void LoadWeights(Stage<Decoder, Tile>& stage) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint4* codes = codes_[side] + tile_ * (Decoder::kTileLoads * kWarpSize);
#pragma unroll
      for (int i = 0; i < Decoder::kTileLoads; ++i) {
        CopyAsync(&stage.codes[place_.warp][side][i][place_.lane], codes + i * kWarpSize);
      }
    }
    if constexpr (Decoder::kScaled) {
      const uint32_t group = GroupOfUnit(group_reciprocal_, tile_ * kTileUnits + place_.lane % 2);
      CopyAsync(&stage.scales[place_.warp][0][0][0] + place_.lane, scales_ + group * kHalfStrip);
    }
  }

  // Tokens past the last keep whatever the stage held: it reaches only sums that nobody reads.
  __device__ void LoadOperands(Stage<Decoder, Tile>& stage) const {
    const int octet = place_.lane % kTileOctets ^ token_ % 2 * 4;
#pragma unroll
    for (int i = 0; i < Tile::kTokens; i += Tile::kPairs * kCopyTokens) {
      if (token_ + i >= tokens_) continue;
      CopyAsync(&stage.operands[place_.tile][token_ + i][octet],
                operands_ + (i * token_octets_ + tile_ * kTileOctets));
    }
  }

  Place<Tile> place_;
  int tile_;
  int end_tile_;
  uint32_t group_reciprocal_;
  const uint4* codes_[2];
  const Pair* scales_;
  const uint4* operands_;
  int token_;
  int tokens_;
  int token_octets_;
};

// A warp's running sums, as Mma lays them out.
template <typename Tile>
using Sums = float[2][Tile::kTokenGroups][4];

// Multiplies a warp's tiles of a stage. The codes go in unscaled, which is exact, and scales are
// applied to the sums of every `ScaleUnits` units.
template <int ScaleUnits, typename Decoder, typename Tile>
__device__ void Multiply(const Stage<Decoder, Tile>& stage, Place<Tile> place, Sums<Tile>& sums) {
  using Operand = typename Decoder::Operand;
  const int g = place.lane / 4;
  uint4 weights[2][kLaneOctets];
  DecodeTile<Decoder>(&stage.codes[place.warp][0][0][place.lane], weights[0]);
  DecodeTile<Decoder>(&stage.codes[place.warp][1][0][place.lane], weights[1]);
  const uint4 loaded = *reinterpret_cast<const uint4*>(stage.scales[place.warp][g]);
  const Pair scales[2][kTileUnits] = {{loaded.x, loaded.y}, {loaded.z, loaded.w}};

#pragma unroll
  for (int group = 0; group < Tile::kTokenGroups; ++group) {
    const uint4* token = stage.operands[place.tile][group * kMmaTokens + g];
    const int octet = place.lane % 4 + g % 2 * 4;
    const uint4 operands[kTileUnits] = {token[octet], token[octet ^ 4]};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int first = 0; first < kTileUnits; first += ScaleUnits) {
        float unscaled[4] = {};
#pragma unroll
        for (int unit = first; unit < first + ScaleUnits; ++unit) {
          MmaOctets<Operand>(weights[side][2 * unit], weights[side][2 * unit + 1], operands[unit],
                             Decoder::kScaled ? unscaled : sums[side][group]);
        }
        if constexpr (Decoder::kScaled) {
          const float2 scale = Widen<__half>(scales[side][first]);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sums[side][group][i] += unscaled[i] * (i < 2 ? scale.x : scale.y);
          }
        }
      }
    }
  }
}

// Runs the pipeline over the block's columns: while one stage is multiplied, all others fill.
template <typename Decoder, typename Tile>
__device__ void Stream(const Product& product, Shared<Decoder, Tile>& shared, Place<Tile> place,
                       int split_tiles, Sums<Tile>& sums) {
  constexpr int kStages = Shared<Decoder, Tile>::kStages;
  const int first_tile = blockIdx.y * split_tiles;
  const int end_tile = min(first_tile + split_tiles, product.tiles());
  const bool one_scale_a_tile = product.format.group_size % kTileColumns == 0;

  Loader<Decoder, Tile> loader(product, place, first_tile + place.tile, end_tile);
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) loader.LoadNext(shared.stages[i]);
  Stage<Decoder, Tile>* spent = &shared.stages[kStages - 1];
  Stage<Decoder, Tile>* stage = &shared.stages[0];
#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; tile += Tile::kStepTiles) {
    WaitForCopies<kStages - 2>();
    // After this barrier everyone's copies into `stage` are visible, and nobody reads `spent`.
    // Warps that have their own columns share nothing.
    if constexpr (Tile::kPairs == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    loader.LoadNext(*spent);
    if (tile + place.tile < end_tile) {
      if (!Decoder::kScaled || one_scale_a_tile) {
        Multiply<kTileUnits>(*stage, place, sums);
      } else {
        Multiply<1>(*stage, place, sums);
      }
    }
    spent = stage;
    stage = stage == &shared.stages[kStages - 1] ? &shared.stages[0] : stage + 1;
  }
}

// Puts the warps' sums where the stages were.
template <typename Decoder, typename Tile>
__device__ void ShareSums(const Sums<Tile>& sums, Place<Tile> place,
                          Shared<Decoder, Tile>& shared) {
  __syncthreads();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int group = 0; group < Tile::kTokenGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = group * kMmaTokens + place.lane % 4 * 2 + i % 2;
        const int row = side * kStripRows + i / 2 * kHalfStrip + place.lane / 4;
        shared.sums[place.warp][token][row] = sums[side][group][i];
      }
    }
  }
  __syncthreads();
}

// Whether this block is the last of those that share its outputs to have stored its sums.
__device__ bool ArrivesLast(unsigned* arrivals) {
  // Release and acquire, as in the programming guide's example for __threadfence: each thread's
  // stores are visible to the device before the count rises, and the last block reads after it.
  __threadfence();
  __syncthreads();
  // atomicInc wraps to zero at the last arrival, ready for the next launch.
  const bool last = threadIdx.x == 0 && atomicInc(arrivals, gridDim.y - 1) == gridDim.y - 1;
  __threadfence();
  return __syncthreads_or(last) != 0;
}

// The grid is [pairs / Tile::kPairs][splits of the columns][tokens / Tile::kTokens].
template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kThreads, Tile::kTokens < 64 ? 2 : 1) void FusedLinear(
    const __grid_constant__ Product product, int split_tiles, SplitScratch scratch) {
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<Shared<Decoder, Tile>*>(shared_memory);
  const Place<Tile> place;
  const int tokens = min(product.tokens - place.first_token, Tile::kTokens);
  const int row = threadIdx.x % kStripRows;
  const int pair = threadIdx.x / kStripRows % Tile::kPairs;
  const int first_token = threadIdx.x / (kStripRows * Tile::kPairs);
  RowPair rows;
  if (first_token < tokens) rows = RowPair(product, blockIdx.x * Tile::kPairs + pair, row);

  Sums<Tile> sums = {};
  Stream(product, shared, place, split_tiles, sums);
  ShareSums(sums, place, shared);

  const int outputs = blockIdx.z * gridDim.x + blockIdx.x;
  const auto split_sums = [&](int split, int token) {
    const int block = outputs * gridDim.y + split;
    return reinterpret_cast<float2*>(scratch.sums) +
           ((block * Tile::kTokens + token) * Tile::kPairs + pair) * kStripRows + row;
  };
#pragma unroll 1
  for (int token = first_token; token < tokens; token += Tile::kTokenStride) {
    float2 total = {};
#pragma unroll
    for (int tile = 0; tile < Tile::kStepTiles; ++tile) {
      const float* of_warp = shared.sums[tile * Tile::kPairs + pair][token];
      total = {total.x + of_warp[row], total.y + of_warp[kStripRows + row]};
    }
    if (gridDim.y == 1) {
      rows.Finish(product, place.first_token + token, total);
    } else {
      *split_sums(blockIdx.y, token) = total;
    }
  }
  if (gridDim.y == 1 || !ArrivesLast(scratch.arrivals + outputs)) return;

  // The splits are added in their own order, so the result does not depend on who came last.
#pragma unroll 1
  for (int token = first_token; token < tokens; token += Tile::kTokenStride) {
    float2 total = {};
#pragma unroll 4
    for (int split = 0; split < gridDim.y; ++split) {
      const float2 part = __ldcg(split_sums(split, token));
      total = {total.x + part.x, total.y + part.y};
    }
    rows.Finish(product, place.first_token + token, total);
  }
}

template <typename Decoder, typename Tile>
void Launch(const Queue& queue, const Product& product, const SplitScratch& scratch) {
  // A product with too few blocks for the multiprocessors splits its columns among more, as long
  // as each is left enough steps to be worth the sums that it hands over.
  constexpr int kLeastSteps = 2;
  dim3 grid(CeilDiv(product.pairs, Tile::kPairs), 1, CeilDiv(product.tokens, Tile::kTokens));
  const int steps = CeilDiv(product.tiles(), Tile::kStepTiles);
  const int wanted = CeilDiv(CeilDiv(queue.multiprocessors * 7, 8), int64_t{grid.x} * grid.z);
  const int split_steps = std::max<int>(CeilDiv(steps, wanted), kLeastSteps);
  grid.y = CeilDiv(steps, split_steps);
  FusedLinear<Decoder, Tile><<<grid, kThreads, sizeof(Shared<Decoder, Tile>), queue.stream>>>(
      product, split_steps * Tile::kStepTiles, scratch);
}

}  // namespace

int64_t SplitScratchFloats(const Queue& queue, int tokens) {
  int64_t block_floats = 0;
  WithTiling(tokens,
             [&]<typename Tile>(Tile) { block_floats = Tile::kTokens * Tile::kPairs * kPairRows; });
  // Splitting stops at the first multiple of the blocks that fills the multiprocessors.
  return 2 * queue.multiprocessors * block_floats;
}

cudaError_t ConfigureFusedLinear() {
  cudaError_t error = cudaSuccess;
  for (const CodecInfo& codec : AllCodecs()) {
    for (int tokens = kMmaTokens; tokens <= 64 && error == cudaSuccess; tokens *= 2) {
      WithDecoder(codec.codec, [&]<typename Decoder>(Decoder) {
        WithTiling(tokens, [&]<typename Tile>(Tile) {
          error = cudaFuncSetAttribute(FusedLinear<Decoder, Tile>,
                                       cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       sizeof(Shared<Decoder, Tile>));
        });
      });
    }
  }
  return error;
}

void LaunchFusedLinear(const Queue& queue, const Product& product, const SplitScratch& scratch) {
  WithDecoder(product.format.codec, [&]<typename Decoder>(Decoder) {
    WithTiling(product.tokens,
               [&]<typename Tile>(Tile) { Launch<Decoder, Tile>(queue, product, scratch); });
  });
}

}  // namespace bitsift::gpu
