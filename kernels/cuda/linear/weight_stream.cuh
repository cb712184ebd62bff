// A warp's weights on their way from global memory, through stages of shared memory, to registers.
// No other warp touches them.
#pragma once

#include "kernels/cuda/device/tiles.cuh"
#include "kernels/cuda/linear/block.cuh"

namespace bitsift::gpu {

// With this decoder, codes go into the tensor cores unscaled, which is exact, and scales are
// applied to the sums. For few tokens that is also less work. It needs plain formats with whole
// units in their groups. Without it, terms of any format are applied to the weights, in f16.
template <typename Decoder>
struct ScalingSums : Decoder {
  using Unscaled = Decoder;
};

// With this one, scaled weights are then rounded to an 8-bit type, under PackedMatrix::gains. So
// the tensor cores sum whole rows, and groups cost them nothing.
template <typename Decoder, GemmType Type>
struct InBytes : Decoder {
  static constexpr GemmType kByteType = Type;
};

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

// Calls `visit` with the decoder of a product that scales its weights.
template <typename Visitor>
void WithProductDecoder(const Product& product, Visitor visit) {
  const GemmType type = product.choice.activations;
  if (type == GemmType::k16Bit) return WithDecoder(product.format.codec, product.precision, visit);
  const auto in_bytes = [&]<typename Decoder>(Decoder) {
    if (type == GemmType::kInt8) return visit(InBytes<Decoder, GemmType::kInt8>());
    visit(InBytes<Decoder, GemmType::kFp8>());
  };
  if (product.format.codec == Codec::kInt4) return in_bytes(Int4Decoder());
  if (product.format.codec == Codec::kInt8) return in_bytes(Int8Decoder());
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
  // A thread's words, for each half of its unit. Those of plain scales are one.
  uint32_t terms[kScalesWeights<Decoder> ? 2 * kTermWords : 1][kBlockWarps][kHalfStrip][2]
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

  __device__ WeightStream(const Product& product, const Share<Tile>& share, Place<Tile> place,
                          WeightStage<Decoder>& first)
      : layout_(product.matrices[0]),
        plain_(kScalesSums<Decoder> || product.has_plain_terms()),
        codes_slot_(&first.codes[place.warp][0][0] + place.lane),
        own_terms_(&first.terms[0][place.warp][0][0][0] + place.lane),
        row_terms_(reinterpret_cast<uint4*>(
            first.terms[FirstTermWord(layout_, place.lane)][place.warp][place.lane / 4])),
        unit_((share.first_tile + place.tile) * kTileUnits + place.lane % 2) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(product, blockIdx.x * Tile::kPairs + place.pair, side);
      const PackedMatrix matrix =
          product.matrices[strip.matrix].Moved(OffsetOf(product, share.pass, side));
      codes_[side] = Opaque(TileCodes<Decoder>(matrix, strip.index, share.first_tile + place.tile) +
                            place.lane);
      if (side != place.lane / 2 % 2) continue;
      band_ = BandOf(matrix, strip.index);
      if constexpr (kInBytes<Decoder>) {
        const float* gains = matrix.gains + strip.index * kStripRows + place.lane / 4;
        gains_ = {gains[0], gains[kHalfStrip]};
      }
    }
    if (plain_) band_ += place.lane / 4 * sizeof(Pair);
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
      CopyAsync(own_terms_.In(stage),
                reinterpret_cast<const Pair*>(band_) +
                    GroupOfUnit(layout_.group_reciprocal, unit_) * kHalfStrip);
    } else if constexpr (kScalesWeights<Decoder>) {
#pragma unroll 1
      for (int half = 0; half <= layout_.bands.half_groups(); ++half) {
        uint32_t* own = own_terms_.In(stage) + half * kTermWords * kBlockThreads;
        ForEachTermWord(
            layout_, band_, unit_, half, threadIdx.x % kWarpSize / 4,
            [&](int index, const uint32_t* word) { CopyAsync(own + index * kBlockThreads, word); });
      }
    }
    unit_ += Tile::kStepTiles * kTileUnits;
  }

  // The warp's copies into the stage must have ended, with a barrier since.
  __device__ TilePair Decode(uint32_t stage) const {
    uint4 offsets = {};
    if (kScalesWeights<Decoder> && !plain_) {
      NarrowTerms(stage);
      offsets = row_terms_.In(stage)[kBlockThreads / 4];
    }
    const uint4 scales = *row_terms_.In(stage);
    TilePair tiles{.scales = {{scales.x, scales.y}, {scales.z, scales.w}}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      DecodeTile<Decoder>(codes_slot_.In(stage) + side * kTileQuads, threadIdx.x % kWarpSize,
                          tiles.octets[side]);
    }
    if constexpr (kScalesWeights<Decoder>) {
      OperandTerms{scales.x, offsets.x}.Apply(tiles.octets[0][0], tiles.octets[0][1]);
      OperandTerms{scales.y, offsets.y}.Apply(tiles.octets[0][2], tiles.octets[0][3]);
      OperandTerms{scales.z, offsets.z}.Apply(tiles.octets[1][0], tiles.octets[1][1]);
      OperandTerms{scales.w, offsets.w}.Apply(tiles.octets[1][2], tiles.octets[1][3]);
    }
    return tiles;
  }

 private:
  static constexpr int kTileQuads = WeightStage<Decoder>::kTileQuads;

  __device__ static int FirstTermWord(const PackedMatrix& layout, int lane) {
    return kScalesWeights<Decoder> && layout.bands.half_groups() ? lane / 2 % 2 * kTermWords : 0;
  }

  // Each thread decodes the words that it copied, and leaves OperandTerms in the first two for the
  // four lanes that share its rows.
  __device__ void NarrowTerms(uint32_t stage) const {
#pragma unroll 1
    for (int half = 0; half <= layout_.bands.half_groups(); ++half) {
      uint32_t* own = own_terms_.In(stage) + half * kTermWords * kBlockThreads;
      const uint32_t words[] = {own[0], own[kBlockThreads], own[2 * kBlockThreads],
                                own[3 * kBlockThreads]};
      TermPair terms(layout_.bands.format, Decoder::kBits, threadIdx.x % kWarpSize / 4, words);
      if constexpr (kInBytes<Decoder>) terms.Amplify(gains_);
      const OperandTerms narrow = terms.Narrow();
      own[0] = narrow.scales;
      own[kBlockThreads] = narrow.offsets;
    }
    // Orders these stores before the other lanes' loads (programming guide, __syncwarp).
    __syncwarp();
  }

  const PackedMatrix& layout_;  // of the terms, which is the same in all the matrices
  const bool plain_;
  StageSlot<uint4> codes_slot_;
  StageSlot<uint32_t> own_terms_;
  StageSlot<uint4> row_terms_;
  uint32_t unit_;
  const uint4* codes_[2];
  const std::byte* band_;
  float2 gains_;
};

}  // namespace bitsift::gpu
