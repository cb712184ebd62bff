// The fused product: packed weights stream through shared memory, are decoded in registers, and
// go straight into the tensor cores. Weights are the 16-row operand and tokens the 8-column one,
// so a single token wastes the least.

#include <algorithm>

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/tiles.cuh"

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
  // Whether two blocks have enough registers on one multiprocessor.
  static constexpr bool kSmall = Tokens <= 16;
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
  static constexpr int kTileQuads = Decoder::kBits * kQuadsForABit;

  uint4 codes[kWarps][2][kTileQuads];
  // With half groups, the second set is for the second halves of units.
  Pair scales[Decoder::kScaled ? 2 : 1][kWarps][kHalfStrip][2][kTileUnits];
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

// Copies a warp's tiles into stages, one after the other.
template <typename Decoder, typename Tile>
class Loader {
 public:
  __device__ Loader(const Product& product, const Pass& pass, Place<Tile> place, int tile,
                    Stage<Decoder, Tile>& first)
      : codes_slot_(&first.codes[place.warp][0][0] + place.lane),
        scales_slot_(&first.scales[0][place.warp][0][0][0] + place.lane),
        operands_slot_(&first.operands[place.tile][TokenOf(place)]
                                      [place.lane % kTileOctets ^ TokenOf(place) % 2 * 4]),
        unit_(tile * kTileUnits + place.lane % 2),
        group_reciprocal_(product.matrices[0].group_reciprocal),
        tokens_left_(Opaque(pass.tokens - TokenOf(place))),
        half_groups_(product.matrices[0].half_groups),
        token_octets_(product.tiles() * kTileOctets) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(product, blockIdx.x * Tile::kPairs + place.pair, side);
      const PackedMatrix matrix =
          product.matrices[strip.matrix].Moved(OffsetOf(product, pass, side));
      codes_[side] = Opaque(TileCodes<Decoder>(matrix, strip.index, tile) + place.lane);
      if (side == place.lane / 2 % 2) scales_ = GroupScales(matrix, strip.index, 0, place.lane / 4);
    }
    operands_ = Opaque(reinterpret_cast<const uint4*>(product.operands.values) +
                       int64_t{pass.first_token + TokenOf(place)} * token_octets_ +
                       tile * kTileOctets + place.lane % kTileOctets);
  }

  __device__ void LoadNext(uint32_t stage) {
    constexpr int kTileQuads = Stage<Decoder, Tile>::kTileQuads;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int i = 0; i < kTileQuads; i += kWarpSize) {
        if (i + kWarpSize > kTileQuads && i + threadIdx.x % kWarpSize >= kTileQuads) break;
        CopyAsync(codes_slot_.In(stage) + side * kTileQuads + i, codes_[side] + i);
      }
      codes_[side] += Tile::kStepTiles * Decoder::kStoredBits * kQuadsForABit;
    }
    if constexpr (Decoder::kScaled) {
      const Pair* scales = scales_ + GroupOfUnit(group_reciprocal_, unit_) * kHalfStrip;
      CopyAsync(scales_slot_.In(stage), scales);
      if (half_groups_) CopyAsync(scales_slot_.In(stage) + kThreads, scales + kHalfStrip);
      unit_ += Tile::kStepTiles * kTileUnits;
    }
    // Tokens past the last keep whatever the stage held: it reaches only sums that nobody reads.
#pragma unroll
    for (int i = 0; i < Tile::kTokens; i += Tile::kPairs * kCopyTokens) {
      if (i >= tokens_left_) break;
      CopyAsync(operands_slot_.In(stage) + i * kTileOctets, operands_ + i * token_octets_);
    }
    operands_ += Tile::kStepTiles * kTileOctets;
  }

 private:
  static constexpr int kCopyTokens = kWarpSize / kTileOctets;

  // The first token that a thread copies, in its block.
  __device__ static int TokenOf(Place<Tile> place) {
    return place.pair * kCopyTokens + place.lane / kTileOctets;
  }

  StageSlot<uint4> codes_slot_;
  StageSlot<Pair> scales_slot_;
  StageSlot<uint4> operands_slot_;
  const uint4* codes_[2];
  const Pair* scales_;
  const uint4* operands_;
  uint32_t unit_;
  uint32_t group_reciprocal_;
  int tokens_left_;
  bool half_groups_;
  int token_octets_;
};

// A warp's running sums, as Mma lays them out.
template <typename Tile>
using Sums = float[2][Tile::kTokenGroups][4];

// Multiplies a warp's tiles of a stage.
template <typename Decoder, typename Tile>
class Multiplier {
 public:
  __device__ Multiplier(Place<Tile> place, bool half_groups, Stage<Decoder, Tile>& first)
      : half_groups_(half_groups),
        codes_(&first.codes[place.warp][0][0] + place.lane),
        scales_(reinterpret_cast<uint4*>(
            first.scales[half_groups ? place.lane / 2 % 2 : 0][place.warp][place.lane / 4])),
        operands_{StageSlot(&first.operands[place.tile][place.lane / 4][place.lane % 8]),
                  StageSlot(&first.operands[place.tile][place.lane / 4][place.lane % 8 ^ 4])} {}

  // The codes go in unscaled, which is exact, and scales are applied to the sums of every
  // `ScaleUnits` units. Half groups do not line up with the instruction's sums, so their weights
  // are scaled first, and they come here as if a tile had one scale.
  template <int ScaleUnits>
  __device__ void Add(uint32_t stage, Sums<Tile>& sums) const {
    const uint4 loaded = *scales_.In(stage);
    Pair scales[2][kTileUnits] = {{loaded.x, loaded.y}, {loaded.z, loaded.w}};
    uint4 weights[2][kLaneOctets];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      DecodeTile<Decoder>(codes_.In(stage) + side * Stage<Decoder, Tile>::kTileQuads,
                          threadIdx.x % kWarpSize, weights[side]);
    }
    if (Decoder::kScaled && ScaleUnits == kTileUnits && half_groups_) {
      constexpr Pair kOnes = 0x3C003C00;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        ScaleOctets(scales[side][0], weights[side][0], weights[side][1]);
        ScaleOctets(scales[side][1], weights[side][2], weights[side][3]);
        scales[side][0] = kOnes;
      }
    }
#pragma unroll
    for (int group = 0; group < Tile::kTokenGroups; ++group) {
      const int skipped = group * kMmaTokens * kTileOctets;
      const uint4 operands[] = {operands_[0].In(stage)[skipped], operands_[1].In(stage)[skipped]};
      AddTile<ScaleUnits>(weights[0], scales[0], operands, sums[0][group]);
      AddTile<ScaleUnits>(weights[1], scales[1], operands, sums[1][group]);
    }
  }

 private:
  template <int ScaleUnits>
  __device__ static void AddTile(const uint4 (&weights)[kLaneOctets],
                                 const Pair (&scales)[kTileUnits],
                                 const uint4 (&operands)[kTileUnits], float (&sums)[4]) {
#pragma unroll
    for (int first = 0; first < kTileUnits; first += ScaleUnits) {
      float unscaled[4] = {};
#pragma unroll
      for (int unit = first; unit < first + ScaleUnits; ++unit) {
        MmaOctets<typename Decoder::Operand>(weights[2 * unit], weights[2 * unit + 1],
                                             operands[unit], Decoder::kScaled ? unscaled : sums);
      }
      if constexpr (Decoder::kScaled) {
        const float2 scale = Widen<__half>(scales[first]);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += unscaled[i] * (i < 2 ? scale.x : scale.y);
      }
    }
  }

  bool half_groups_;
  StageSlot<uint4> codes_;
  StageSlot<uint4> scales_;
  StageSlot<uint4> operands_[kTileUnits];
};

// Runs the pipeline over the block's columns: while one stage is multiplied, all others fill.
template <typename Decoder, typename Tile>
__device__ void Stream(const Product& product, const Pass& pass, Shared<Decoder, Tile>& shared,
                       Place<Tile> place, int split_tiles, Sums<Tile>& sums) {
  constexpr int kAhead = Shared<Decoder, Tile>::kStages - 1;
  constexpr uint32_t kStageBytes = sizeof(Stage<Decoder, Tile>);
  const int first_tile = blockIdx.y * split_tiles;
  const int tiles = min(split_tiles, product.tiles() - first_tile);
  const bool half_groups = product.matrices[0].half_groups;
  const bool one_scale_a_tile = half_groups || product.format.group_size % kTileColumns == 0;

  Loader<Decoder, Tile> loader(product, pass, place, first_tile + place.tile, shared.stages[0]);
#pragma unroll
  for (int i = 0; i < kAhead; ++i) {
    if (i * Tile::kStepTiles + place.tile < tiles) loader.LoadNext(i * kStageBytes);
    CommitCopies();
  }
  const Multiplier<Decoder, Tile> multiplier(place, half_groups, shared.stages[0]);
  const int own_tile = Opaque(place.tile);
  uint32_t spent = kAhead * kStageBytes;
  uint32_t stage = 0;
#pragma unroll 1
  for (int left = tiles; left > 0; left -= Tile::kStepTiles) {
    WaitForCopies<kAhead - 1>();
    // After this barrier everyone's copies into `stage` are visible, and nobody reads `spent`.
    // Warps that have their own columns share nothing.
    if constexpr (Tile::kPairs == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    if (kAhead * Tile::kStepTiles + own_tile < left) loader.LoadNext(spent);
    CommitCopies();
    if (own_tile >= left) continue;
    if (!Decoder::kScaled || one_scale_a_tile) {
      multiplier.template Add<kTileUnits>(stage, sums);
    } else {
      multiplier.template Add<1>(stage, sums);
    }
    spent = stage;
    stage = stage == kAhead * kStageBytes ? 0 : stage + kStageBytes;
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

// The grid is [pairs / Tile::kPairs][splits of the columns][passes].
template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kThreads, Tile::kSmall ? 2 : 1) void FusedLinear(
    const __grid_constant__ Product product, int split_tiles, SplitScratch scratch) {
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<Shared<Decoder, Tile>*>(shared_memory);
  const Place<Tile> place;
  const int next_token = blockIdx.z * Tile::kTokens;
  const Pass pass = product.passes.list != nullptr
                        ? product.passes.list[blockIdx.z]
                        : Pass{next_token, min(product.tokens - next_token, Tile::kTokens)};
  const int tokens = pass.tokens;
  if (tokens == 0) return;
  const int row = threadIdx.x % kStripRows;
  const int pair = threadIdx.x / kStripRows % Tile::kPairs;
  const int first_token = threadIdx.x / (kStripRows * Tile::kPairs);

  // A small batch is over quickly, so the wait for the rows' constants would count at its end.
  RowPair rows;
  const auto load_rows = [&] {
    if (first_token < tokens) rows = RowPair(product, blockIdx.x * Tile::kPairs + pair, row, pass);
  };
  Sums<Tile> sums = {};
  if (Tile::kSmall) load_rows();
  Stream(product, pass, shared, place, split_tiles, sums);
  if (!Tile::kSmall) load_rows();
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
      rows.Finish(product, pass.first_token + token, total);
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
    rows.Finish(product, pass.first_token + token, total);
  }
}

template <typename Decoder, typename Tile>
void Launch(const Queue& queue, const Product& product, const SplitScratch& scratch) {
  // A product with too few blocks for the multiprocessors splits its columns among more, as long
  // as each is left enough steps to be worth the sums that it hands over.
  constexpr int kLeastSteps = 2;
  dim3 grid(CeilDiv(product.pairs, Tile::kPairs), 1, CeilDiv(product.tokens, Tile::kTokens));
  if (product.passes.list != nullptr) grid.z = product.passes.count;
  const int steps = CeilDiv(product.tiles(), Tile::kStepTiles);
  const int wanted = CeilDiv(CeilDiv(queue.multiprocessors * 7, 8), int64_t{grid.x} * grid.z);
  const int split_steps = std::max<int>(CeilDiv(steps, wanted), kLeastSteps);
  grid.y = CeilDiv(steps, split_steps);
  FusedLinear<Decoder, Tile><<<grid, kThreads, sizeof(Shared<Decoder, Tile>), queue.stream>>>(
      product, split_steps * Tile::kStepTiles, scratch);
}

}  // namespace

int FusedBlockTokens(int tokens) {
  WithTiling(tokens, [&]<typename Tile>(Tile) { tokens = Tile::kTokens; });
  return tokens;
}

int64_t SplitScratchFloats(const Queue& queue, int tokens) {
  int64_t block_floats = 0;
  WithTiling(tokens,
             [&]<typename Tile>(Tile) { block_floats = Tile::kTokens * Tile::kPairs * kPairRows; });
  // Splitting stops at the first multiple of the blocks that fills the multiprocessors.
  return 2 * queue.multiprocessors * block_floats;
}

cudaError_t ConfigureFusedLinear() {
  cudaError_t error = cudaSuccess;
  const auto configure = [&]<typename Decoder>(Decoder) {
    for (int tokens = kMmaTokens; tokens <= 64 && error == cudaSuccess; tokens *= 2) {
      WithTiling(tokens, [&]<typename Tile>(Tile) {
        error = cudaFuncSetAttribute(FusedLinear<Decoder, Tile>,
                                     cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     sizeof(Shared<Decoder, Tile>));
      });
    }
  };
  for (const CodecInfo& codec : AllCodecs()) WithDecoder(codec.codec, Precision::kFull, configure);
  configure(UpperPlaneDecoder());
  return error;
}

void LaunchFusedLinear(const Queue& queue, const Product& product, const SplitScratch& scratch) {
  const int tokens = product.passes.list != nullptr ? product.passes.most_tokens : product.tokens;
  WithDecoder(product.format.codec, product.precision, [&]<typename Decoder>(Decoder) {
    WithTiling(tokens,
               [&]<typename Tile>(Tile) { Launch<Decoder, Tile>(queue, product, scratch); });
  });
}

}  // namespace bitsift::gpu
