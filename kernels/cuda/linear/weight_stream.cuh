// A warp's weights on their way from global memory, through stages of shared memory, to registers.
// No other warp touches them.
#pragma once

#include "kernels/cuda/device/tiles.cuh"
#include "kernels/cuda/linear/block.cuh"

namespace bitsift::gpu {

// With this decoder, codes go into the tensor cores unscaled, which is exact, and scales are
// applied to the sums. For few tokens that is also less work. It needs plain formats with whole
// units in their groups. Without it, scales and zero points of any format are applied to the
// weights, in f16.
template <typename Decoder>
struct ScalingSums : Decoder {
  using Unscaled = Decoder;
};

// With this decoder, scaled weights are then rounded to an 8-bit type, under PackedMatrix::gains.
// So the tensor cores sum whole rows, and groups cost them nothing.
template <typename Decoder, GemmType Type>
struct InBytes : Decoder {};

template <typename Decoder>
constexpr bool kScalesSums = requires { typename Decoder::Unscaled; };
template <typename Decoder>
constexpr bool kScalesWeights = Decoder::kScaled && !kScalesSums<Decoder>;

template <typename Decoder>
constexpr GemmType kGemmTypeOf = GemmType::k16Bit;
template <typename Decoder, GemmType Type>
constexpr GemmType kGemmTypeOf<InBytes<Decoder, Type>> = Type;

template <typename Decoder>
constexpr bool kInBytes = kGemmTypeOf<Decoder> != GemmType::k16Bit;
template <typename Decoder>
using SumOf = std::conditional_t<kGemmTypeOf<Decoder> == GemmType::kInt8, int, float>;

// The unit of the build that has a decoder's mma.sync kernels. These four take about equally long,
// as a common decoder has more kernels than the others.
template <typename Decoder>
constexpr int kBuildUnitOf = Decoder::kCommon && Decoder::kBits == 8  ? 0
                             : Decoder::kCommon || Decoder::kBits < 4 ? 1
                             : Decoder::kBits <= 5                    ? 2
                                                                      : 3;

// Calls `visit` with the decoder of a GEMM that scales its weights.
template <typename Visitor>
void WithGemmDecoder(const Gemm& gemm, Visitor visit) {
  const GemmType type = gemm.choice.type;
  if (type == GemmType::k16Bit) return WithDecoder(gemm.format.codec, gemm.precision, visit);
  const auto in_bytes = [&]<typename Decoder>(Decoder) {
    if (type == GemmType::kInt8) return visit(InBytes<Decoder, GemmType::kInt8>());
    visit(InBytes<Decoder, GemmType::kFp8>());
  };
  if (gemm.format.codec == Codec::kInt4) return in_bytes(Int4Decoder());
  if (gemm.format.codec == Codec::kInt8) return in_bytes(Int8Decoder());
  in_bytes(Fp8Decoder());
}

// Four f16 values, within the range of the type, as its bytes.
template <GemmType Type>
__device__ uint32_t ToBytes(Pair first, Pair second) {
  if constexpr (Type == GemmType::kFp8) {
    const auto two = [](Pair pair) -> uint32_t {
      return __nv_cvt_halfraw2_to_fp8x2(AsHalves(pair), __NV_SATFINITE, __NV_E4M3);
    };
    return two(first) | two(second) << 16;
  } else {
    // Adding 1536 rounds to an integer, and leaves its two's complement in the low byte.
    constexpr Pair kMinus1536s = 0xE600E600;
    return __byte_perm(Subtract(first, kMinus1536s), Subtract(second, kMinus1536s), 0x6420);
  }
}

// The first operand of an 8-bit matrix instruction, from the octets of rows g and g + 8.
template <GemmType Type>
__device__ uint4 ByteOperand(uint4 upper, uint4 lower) {
  return {ToBytes<Type>(upper.x, upper.y), ToBytes<Type>(lower.x, lower.y),
          ToBytes<Type>(upper.z, upper.w), ToBytes<Type>(lower.z, lower.w)};
}

// The weights that a block reads in one step.
template <typename Decoder>
struct WeightStage {
  static constexpr int kTileQuads = Decoder::kBits * kQuadsForABit;

  uint4 codes[kBlockWarps][2][kTileQuads];
  // A thread's words of scales and zero points, for each half of its unit. Plain scales take one
  // word.
  uint32_t params[kScalesWeights<Decoder> ? 2 * kParamWords : 1][kBlockWarps][kHalfStrip][2]
                 [kTileUnits];
};

// A lane's share of a tile of both strips.
struct TilePair {
  uint4 octets[2][kLaneOctets];
  Pair scales[2][kTileUnits];  // still to be applied, with ScalingSums
};

template <typename Decoder, typename Tile>
class WeightStream {
 public:
  static constexpr uint32_t kStageBytes = sizeof(WeightStage<Decoder>);

  __device__ WeightStream(const Gemm& gemm, const BlockTile<Tile>& block, Place<Tile> place,
                          WeightStage<Decoder>& first)
      : layout_(gemm.matrices[0]),
        plain_(kScalesSums<Decoder> || gemm.has_plain_scales()),
        codes_slot_(&first.codes[place.warp][0][0] + place.lane),
        own_params_(&first.params[0][place.warp][0][0][0] + place.lane),
        row_params_(reinterpret_cast<uint4*>(
            first.params[FirstParamWord(layout_, place.lane)][place.warp][place.lane / 4])),
        unit_((block.first_tile + place.tile) * kTileUnits + place.lane % 2) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(gemm, blockIdx.x * Tile::kPairs + place.pair, side);
      const PackedMatrix matrix =
          gemm.matrices[strip.matrix].Moved(OffsetOf(gemm, block.pass, side));
      codes_[side] = Opaque(TileCodes<Decoder>(matrix, strip.index, block.first_tile + place.tile) +
                            place.lane);
      if (side != place.lane / 2 % 2) continue;
      scale_pack_ = ScalePackOf(matrix, strip.index);
      if constexpr (kInBytes<Decoder>) {
        const float* gains = matrix.gains + strip.index * kStripRows + place.lane / 4;
        gains_ = {gains[0], gains[kHalfStrip]};
      }
    }
    if (plain_) scale_pack_ += place.lane / 4 * sizeof(Pair);
  }

  // Starts to copy the warp's next tiles into a stage.
  __device__ void LoadNext(uint32_t stage) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int i = 0; i < kTileQuads; i += kWarpSize) {
        if (i + kWarpSize > kTileQuads && i + threadIdx.x % kWarpSize >= kTileQuads) break;
        CopyAsync(codes_slot_.In(stage) + side * kTileQuads + i, codes_[side] + i);
      }
      codes_[side] += Tile::kStepTiles * Decoder::kStoredBits * kQuadsForABit;
    }
    if (Decoder::kScaled && plain_) {
      CopyAsync(own_params_.In(stage),
                reinterpret_cast<const Pair*>(scale_pack_) +
                    GroupOfUnit(layout_.group_reciprocal, unit_) * kHalfStrip);
    } else if constexpr (kScalesWeights<Decoder>) {
#pragma unroll 1
      for (int half = 0; half <= layout_.scale_layout.half_groups(); ++half) {
        uint32_t* own = own_params_.In(stage) + half * kParamWords * kBlockThreads;
        ForEachParamWord(
            layout_, scale_pack_, unit_, half, threadIdx.x % kWarpSize / 4,
            [&](int index, const uint32_t* word) { CopyAsync(own + index * kBlockThreads, word); });
      }
    }
    unit_ += Tile::kStepTiles * kTileUnits;
  }

  // The warp's copies into the stage must have ended, with a barrier since.
  __device__ TilePair Decode(uint32_t stage) const {
    uint4 offsets = {};
    if (kScalesWeights<Decoder> && !plain_) {
      NarrowParams(stage);
      offsets = row_params_.In(stage)[kBlockThreads / 4];
    }
    const uint4 scales = *row_params_.In(stage);
    TilePair tiles{.scales = {{scales.x, scales.y}, {scales.z, scales.w}}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      DecodeTile<Decoder>(codes_slot_.In(stage) + side * kTileQuads, threadIdx.x % kWarpSize,
                          tiles.octets[side]);
    }
    if constexpr (kScalesWeights<Decoder>) {
      OperandParams{scales.x, offsets.x}.Apply(tiles.octets[0][0], tiles.octets[0][1]);
      OperandParams{scales.y, offsets.y}.Apply(tiles.octets[0][2], tiles.octets[0][3]);
      OperandParams{scales.z, offsets.z}.Apply(tiles.octets[1][0], tiles.octets[1][1]);
      OperandParams{scales.w, offsets.w}.Apply(tiles.octets[1][2], tiles.octets[1][3]);
    }
    return tiles;
  }

 private:
  static constexpr int kTileQuads = WeightStage<Decoder>::kTileQuads;

  __device__ static int FirstParamWord(const PackedMatrix& layout, int lane) {
    return kScalesWeights<Decoder> && layout.scale_layout.half_groups() ? lane / 2 % 2 * kParamWords
                                                                        : 0;
  }

  // Each thread decodes the words that it copied, and leaves OperandParams in the first two for the
  // four lanes that share its rows.
  __device__ void NarrowParams(uint32_t stage) const {
#pragma unroll 1
    for (int half = 0; half <= layout_.scale_layout.half_groups(); ++half) {
      uint32_t* own = own_params_.In(stage) + half * kParamWords * kBlockThreads;
      const uint32_t words[] = {own[0], own[kBlockThreads], own[2 * kBlockThreads],
                                own[3 * kBlockThreads]};
      ParamPair params(layout_.scale_layout.format, Decoder::kBits, threadIdx.x % kWarpSize / 4,
                       words);
      if constexpr (kInBytes<Decoder>) params.Amplify(gains_);
      const OperandParams narrow = params.Narrow();
      own[0] = narrow.scales;
      own[kBlockThreads] = narrow.offsets;
    }
    // Orders these stores before the other lanes' loads (programming guide, __syncwarp).
    __syncwarp();
  }

  const PackedMatrix& layout_;  // for its ScaleLayout, which is the same in all the matrices
  const bool plain_;
  StageSlot<uint4> codes_slot_;
  StageSlot<uint32_t> own_params_;
  StageSlot<uint4> row_params_;
  uint32_t unit_;
  const uint4* codes_[2];
  const std::byte* scale_pack_;
  float2 gains_;
};

}  // namespace bitsift::gpu
