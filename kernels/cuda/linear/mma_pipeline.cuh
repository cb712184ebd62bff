// The loop of the kernels that use cp.async and mma.sync: while one stage is multiplied, all the
// others fill.
#pragma once

#include "kernels/cuda/linear/operands.cuh"
#include "kernels/cuda/linear/weight_stream.cuh"

namespace bitsift::gpu {

// Adds the products of a tile in 8 bits, whose two operands are the first of `weights`.
__device__ inline void AddByteTile(const uint4 (&weights)[kLaneOctets], uint4 operands,
                                   int (&sums)[4]) {
  MmaBytes(weights[0], operands.x, operands.y, sums);
  MmaBytes(weights[1], operands.z, operands.w, sums);
}

// Ada's tensor cores accumulate FP8 products in 13 bits, so each tile's sum is promoted to float.
__device__ inline void AddByteTile(const uint4 (&weights)[kLaneOctets], uint4 operands,
                                   float (&sums)[4]) {
  float of_tile[4] = {};
  MmaBytes(weights[0], operands.x, operands.y, of_tile);
  MmaBytes(weights[1], operands.z, operands.w, of_tile);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += of_tile[i];
}

template <typename Decoder, typename Tile>
class MmaPipeline {
  // The most that sm_86 and sm_89 give a block, less a little for reductions.
  static constexpr int kSharedBytes = (99 << 10) - 512;
  static constexpr int kTokenQuads = TileOperandBytes(kGemmTypeOf<Decoder>) / sizeof(uint4);
  // In 16 bits, odd tokens have their two units swapped, so that a load of two tokens' units uses
  // all banks.
  using OperandStage = uint4[Tile::kStepTiles][Tile::kTokens][kTokenQuads];
  using Weights = WeightStream<Decoder, Tile>;
  static constexpr int kStages =
      std::min<int>(kSharedBytes / (Weights::kStageBytes + sizeof(OperandStage)), 5);
  static constexpr int kAhead = kStages - 1;
  static_assert(kAhead >= 1);

 public:
  union Shared {
    struct {
      WeightStage<Decoder> weights[kStages];
      OperandStage operands[kStages];
    } stages;
    SharedSums<Tile> sums;
  };

  // The most tiles of one token that the operands' stages hold, in place of all tokens' stages.
  static constexpr int kResidentTiles = kStages * Tile::kStepTiles * Tile::kTokens;

  // If `resident`, the caller writes one token's operands to the start of their stages.
  __device__ MmaPipeline(const Gemm& gemm, const BlockTile<Tile>& block, Shared& shared,
                         bool resident)
      : block_(block),
        resident_(resident),
        one_scale_a_tile_(gemm.format.group_size % kTileColumns == 0),
        weights_(gemm, block, place_, shared.stages.weights[0]),
        copies_(&shared.stages.operands[0][place_.tile][CopiedToken()]
                                       [Swizzled(CopiedToken(), place_.lane % kTokenQuads)]),
        units_{UnitSlot(shared, 0), UnitSlot(shared, 1)},
        tokens_left_(Opaque(block.pass.tokens - CopiedToken())),
        token_quads_(gemm.tiles() * kTokenQuads),
        operands_(Opaque(reinterpret_cast<const uint4*>(gemm.operands.values) +
                         int64_t{block.pass.first_token + CopiedToken()} * token_quads_ +
                         (block.first_tile + place_.tile) * kTokenQuads +
                         place_.lane % kTokenQuads)) {}

  // StartWeights and StartOperands fill the first stages. Only the operands need earlier kernels to
  // end.
  __device__ void StartWeights() {
#pragma unroll 1
    for (int i = 0; i < kAhead && i * Tile::kStepTiles + place_.tile < block_.tiles; ++i)
      weights_.LoadNext(i * Weights::kStageBytes);
  }

  __device__ void StartOperands() {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (!resident_ && i * Tile::kStepTiles + place_.tile < block_.tiles)
        LoadOperands(i * sizeof(OperandStage));
      CommitCopies();
    }
  }

  __device__ void Run(Sums<Tile, SumOf<Decoder>>& sums) {
    if (kScalesSums<Decoder> && !one_scale_a_tile_) return RunSteps<1>(sums);
    RunSteps<kTileUnits>(sums);
  }

 private:
  static constexpr int kCopyTokens = kWarpSize / kTokenQuads;

  __device__ static int Swizzled(int token, int quad) {
    return kInBytes<Decoder> ? quad : quad ^ token % 2 * 4;
  }

  // The first token that a thread copies, in its block.
  __device__ int CopiedToken() const {
    return place_.pair * kCopyTokens + place_.lane / kTokenQuads;
  }

  // Where a lane finds its operands of a unit. In 8 bits, the first slot has both units.
  __device__ StageSlot<uint4> UnitSlot(Shared& shared, int unit) const {
    const int g = place_.lane / 4;
    const int quad = unit * 4 % kTokenQuads + place_.lane % 4;
    uint4* first = &shared.stages.operands[0][0][0][0];
    return StageSlot(
        first + (resident_ ? (block_.first_tile + place_.tile) * kTokenQuads + quad
                           : (place_.tile * Tile::kTokens + g) * kTokenQuads + Swizzled(g, quad)));
  }

  // Tokens past the last keep whatever the stage held, which reaches only sums that nobody reads.
  __device__ void LoadOperands(uint32_t stage) {
#pragma unroll
    for (int i = 0; i < Tile::kTokens; i += Tile::kPairs * kCopyTokens) {
      if (i >= tokens_left_) break;
      CopyAsync(copies_.In(stage) + i * kTokenQuads, operands_ + i * token_quads_);
    }
    operands_ += Tile::kStepTiles * kTokenQuads;
  }

  // Scales that are applied to sums are the same for every `ScaleUnits` units.
  template <int ScaleUnits>
  __device__ void RunSteps(Sums<Tile, SumOf<Decoder>>& sums) {
    constexpr uint32_t kStepBytes = Tile::kStepTiles * kTokenQuads * sizeof(uint4);
    // Warps that have their own columns share nothing, so each may stop at its own last tile.
    constexpr bool kAlone = Tile::kPairs == 1;
    const int end = kAlone ? 0 : Opaque(-place_.tile);
    // The offsets of a stage's weights, and of its operands.
    uint2 spent = {kAhead * Weights::kStageBytes, kAhead * sizeof(OperandStage)};
    uint2 stage = {};
    const uint32_t operand_step = Opaque<uint32_t>(resident_ ? kStepBytes : sizeof(OperandStage));
    const uint32_t operand_end = Opaque<uint32_t>(resident_ ? ~0U : kStages * sizeof(OperandStage));
#pragma unroll 1
    for (int left = block_.tiles - place_.tile; left > end; left -= Tile::kStepTiles) {
      WaitForCopies<kAhead - 1>();
      // After this barrier everyone's copies into `stage` are visible, and nobody reads `spent`.
      if constexpr (kAlone) {
        __syncwarp();
      } else {
        __syncthreads();
      }
      if (left > kAhead * Tile::kStepTiles) {
        weights_.LoadNext(spent.x);
        if (!resident_) LoadOperands(spent.y);
      }
      CommitCopies();
      if (kAlone || left > 0) Add<ScaleUnits>(stage, sums);
      spent = stage;
      stage = {stage.x + Weights::kStageBytes, stage.y + operand_step};
      if (stage.x == kStages * Weights::kStageBytes) stage.x = 0;
      if (stage.y == operand_end) stage.y = 0;
    }
  }

  template <int ScaleUnits>
  __device__ void Add(uint2 stage, Sums<Tile, SumOf<Decoder>>& sums) const {
    constexpr GemmType kType = kGemmTypeOf<Decoder>;
    TilePair tiles = weights_.Decode(stage.x);
    if constexpr (kInBytes<Decoder>) {
#pragma unroll
      for (auto& octets : tiles.octets) {
        octets[0] = ByteOperand<kType>(octets[0], octets[1]);
        octets[1] = ByteOperand<kType>(octets[2], octets[3]);
      }
    }
#pragma unroll
    for (int group = 0; group < Tile::kTokenGroups; ++group) {
      const int skipped = group * kMmaTokens * kTokenQuads;
      const uint4 first = units_[0].In(stage.y)[skipped];
      const uint4 second = kInBytes<Decoder> ? first : units_[1].In(stage.y)[skipped];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if constexpr (kInBytes<Decoder>) {
          AddByteTile(tiles.octets[side], first, sums[side][group]);
        } else {
          AddTile<ScaleUnits>(tiles.octets[side], tiles.scales[side], {first, second},
                              sums[side][group]);
        }
      }
    }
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

  const Place<Tile> place_;
  const BlockTile<Tile>& block_;
  const bool resident_;
  const bool one_scale_a_tile_;
  Weights weights_;
  StageSlot<uint4> copies_;
  StageSlot<uint4> units_[kTileUnits];
  int tokens_left_;
  int token_quads_;
  const uint4* operands_;
};

}  // namespace bitsift::gpu
