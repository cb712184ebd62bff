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

// With this decoder, codes go into the tensor cores unscaled, which is exact, and scales are
// applied to the sums. For few tokens that is also less work. It needs plain formats with whole
// units in their groups. Without it, terms of any format are applied to the weights, in f16.
template <typename Decoder>
struct ScalingSums : Decoder {
  using Unscaled = Decoder;
};

template <typename Decoder>
constexpr bool kScalesSums = requires { typename Decoder::Unscaled; };
template <typename Decoder>
constexpr bool kScalesWeights = Decoder::kScaled && !kScalesSums<Decoder>;

// What a block reads in one step.
template <typename Decoder, typename Tile>
struct Stage {
  static constexpr int kTileQuads = Decoder::kBits * kQuadsForABit;

  uint4 codes[kWarps][2][kTileQuads];
  // A thread's words, for each half of its unit. Those of plain scales are one.
  uint32_t terms[kScalesWeights<Decoder> ? 2 * kTermWords : 1][kWarps][kHalfStrip][2][kTileUnits];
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
        terms_slot_(&first.terms[0][place.warp][0][0][0] + place.lane),
        operands_slot_(&first.operands[place.tile][TokenOf(place)]
                                      [place.lane % kTileOctets ^ TokenOf(place) % 2 * 4]),
        unit_(tile * kTileUnits + place.lane % 2),
        layout_(product.matrices[0]),
        tokens_left_(Opaque(pass.tokens - TokenOf(place))),
        token_octets_(product.tiles() * kTileOctets) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(product, blockIdx.x * Tile::kPairs + place.pair, side);
      const PackedMatrix matrix =
          product.matrices[strip.matrix].Moved(OffsetOf(product, pass, side));
      codes_[side] = Opaque(TileCodes<Decoder>(matrix, strip.index, tile) + place.lane);
      if (side == place.lane / 2 % 2) band_ = BandOf(matrix, strip.index);
    }
    if constexpr (kScalesSums<Decoder>) band_ += place.lane / 4 * sizeof(Pair);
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
    if constexpr (kScalesSums<Decoder>) {
      CopyAsync(terms_slot_.In(stage),
                reinterpret_cast<const Pair*>(band_) +
                    GroupOfUnit(layout_.group_reciprocal, unit_) * kHalfStrip);
    } else if constexpr (Decoder::kScaled) {
#pragma unroll 1
      for (int half = 0; half <= layout_.bands.half_groups(); ++half) {
        ForEachTermWord(layout_, band_, unit_, half, threadIdx.x % kWarpSize / 4,
                        [&](int index, const uint32_t* word) {
                          CopyAsync(terms_slot_.In(stage) + (half * kTermWords + index) * kThreads,
                                    word);
                        });
      }
    }
    unit_ += Tile::kStepTiles * kTileUnits;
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
  StageSlot<uint32_t> terms_slot_;
  StageSlot<uint4> operands_slot_;
  const uint4* codes_[2];
  const std::byte* band_;
  const uint4* operands_;
  uint32_t unit_;
  const PackedMatrix& layout_;  // of the terms, which is the same in all the matrices
  int tokens_left_;
  int token_octets_;
};

// A warp's running sums, as Mma lays them out.
template <typename Tile>
using Sums = float[2][Tile::kTokenGroups][4];

// Multiplies a warp's tiles of a stage.
template <typename Decoder, typename Tile>
class Multiplier {
 public:
  __device__ Multiplier(Place<Tile> place, const TermBands& bands, Stage<Decoder, Tile>& first)
      : bands_(bands),
        codes_(&first.codes[place.warp][0][0] + place.lane),
        own_terms_(&first.terms[0][place.warp][0][0][0] + place.lane),
        terms_(reinterpret_cast<uint4*>(first.terms[kScalesWeights<Decoder> && bands.half_groups()
                                                        ? place.lane / 2 % 2 * kTermWords
                                                        : 0][place.warp][place.lane / 4])),
        operands_{StageSlot(&first.operands[place.tile][place.lane / 4][place.lane % 8]),
                  StageSlot(&first.operands[place.tile][place.lane / 4][place.lane % 8 ^ 4])} {}

  // Scales that are applied to sums are the same for every `ScaleUnits` units.
  template <int ScaleUnits>
  __device__ void Add(uint32_t stage, Sums<Tile>& sums) const {
    if constexpr (kScalesWeights<Decoder>) NarrowTerms(stage);
    const uint4 loaded = *terms_.In(stage);
    const Pair scales[2][kTileUnits] = {{loaded.x, loaded.y}, {loaded.z, loaded.w}};
    uint4 weights[2][kLaneOctets];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      DecodeTile<Decoder>(codes_.In(stage) + side * Stage<Decoder, Tile>::kTileQuads,
                          threadIdx.x % kWarpSize, weights[side]);
    }
    if constexpr (kScalesWeights<Decoder>) {
      const uint4 offsets = terms_.In(stage)[kThreads / 4];
      OperandTerms{loaded.x, offsets.x}.Apply(weights[0][0], weights[0][1]);
      OperandTerms{loaded.y, offsets.y}.Apply(weights[0][2], weights[0][3]);
      OperandTerms{loaded.z, offsets.z}.Apply(weights[1][0], weights[1][1]);
      OperandTerms{loaded.w, offsets.w}.Apply(weights[1][2], weights[1][3]);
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
  // Each thread decodes the words that it copied, and leaves OperandTerms in the first two for the
  // four lanes that share its rows.
  __device__ void NarrowTerms(uint32_t stage) const {
#pragma unroll 1
    for (int half = 0; half <= bands_.half_groups(); ++half) {
      uint32_t* own = own_terms_.In(stage) + half * kTermWords * kThreads;
      const uint32_t words[] = {own[0], own[kThreads], own[2 * kThreads], own[3 * kThreads]};
      const OperandTerms terms =
          TermPair(bands_.format, Decoder::kBits, threadIdx.x % kWarpSize / 4, words).Narrow();
      own[0] = terms.scales;
      own[kThreads] = terms.offsets;
    }
    __syncwarp();
  }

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
                                             operands[unit],
                                             kScalesSums<Decoder> ? unscaled : sums);
      }
      if constexpr (kScalesSums<Decoder>) {
        const float2 scale = Widen<__half>(scales[first]);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += unscaled[i] * (i < 2 ? scale.x : scale.y);
      }
    }
  }

  const TermBands& bands_;
  StageSlot<uint4> codes_;
  StageSlot<uint32_t> own_terms_;
  StageSlot<uint4> terms_;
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
  const bool one_scale_a_tile = product.format.group_size % kTileColumns == 0;

  Loader<Decoder, Tile> loader(product, pass, place, first_tile + place.tile, shared.stages[0]);
#pragma unroll
  for (int i = 0; i < kAhead; ++i) {
    if (i * Tile::kStepTiles + place.tile < tiles) loader.LoadNext(i * kStageBytes);
    CommitCopies();
  }
  const Multiplier<Decoder, Tile> multiplier(place, product.matrices[0].bands, shared.stages[0]);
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
    if (!kScalesSums<Decoder> || one_scale_a_tile) {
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

// Calls visit(decoder, tiling) with the kernel's template arguments.
template <typename Visitor>
void WithKernel(QuantFormat format, Precision precision, int tokens, Visitor visit) {
  WithDecoder(format.codec, precision, [&]<typename Decoder>(Decoder decoder) {
    WithTiling(tokens, [&]<typename Tile>(Tile tiling) {
      if constexpr (Decoder::kScaled && Tile::kSmall) {
        if (format.is_plain() && format.group_size % kUnitColumns == 0)
          return visit(ScalingSums<Decoder>(), tiling);
      }
      visit(decoder, tiling);
    });
  });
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
  const auto configure = [&]<typename Decoder, typename Tile>(Decoder, Tile) {
    if (error != cudaSuccess) return;
    error = cudaFuncSetAttribute(FusedLinear<Decoder, Tile>,
                                 cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 sizeof(Shared<Decoder, Tile>));
  };
  for (int tokens = kMmaTokens; tokens <= 64; tokens *= 2) {
    for (const int64_t group_size : {kUnitColumns / 2, kUnitColumns}) {
      for (const CodecInfo& codec : AllCodecs())
        WithKernel({codec.codec, group_size}, Precision::kFull, tokens, configure);
      WithKernel({Codec::kInt4Plus4, group_size}, Precision::kCoarse, tokens, configure);
    }
  }
  return error;
}

void LaunchFusedLinear(const Queue& queue, const Product& product, const SplitScratch& scratch) {
  const int tokens = product.passes.list != nullptr ? product.passes.most_tokens : product.tokens;
  WithKernel(product.format, product.precision, tokens,
             [&]<typename Decoder, typename Tile>(Decoder, Tile) {
               Launch<Decoder, Tile>(queue, product, scratch);
             });
}

}  // namespace bitsift::gpu
