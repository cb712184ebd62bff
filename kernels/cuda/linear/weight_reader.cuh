// Decodes a TwoTiles into a warp's registers.
#pragma once

#include "kernels/cuda/linear/weight_loader.cuh"

namespace bitsift::gpu {

// A unit's parameters for rows g and g + 8. A decoder uses only some of them.
struct UnitParams {
  Pair scales;
  Pair shifts;  // offsets, or zero points plus 1024
  float2 wide_scales;
};

using TileParams = UnitParams[kTileUnits];

// If `FewTokens`, codes go into the tensor cores unscaled where the format allows, and the caller
// applies the wide scales to the sums. That is exact, and for few tokens also less work. Otherwise
// weights are scaled in f16.
template <typename Decoder, bool FewTokens>
class WeightReader {
  using Tiles = TwoTiles<Decoder>;
  static constexpr QuantFormat kFormat = LayoutFor<Decoder>({}).format;
  static constexpr bool kKnown = kKnowsFormat<Decoder>;
  static constexpr bool kHasZeros = kFormat.shift == Shift::kZeroPoint;
  static constexpr bool kIsTiny = kFormat.scale_type == ScaleType::kE4m3;
  // Whether the parameters need so much arithmetic that the four lanes of a row share it out.
  static constexpr bool kSharesWork =
      Decoder::kScaled && (!kKnown || kFormat.scale_type == ScaleType::kTwoLevel);
  // Takes the largest E4M3 scale to just under the largest f16.
  static constexpr float kTinyBoost = 128;

 public:
  static constexpr bool kScalesSums =
      FewTokens && kKnown && !kSharesWork && kFormat.group_size == kUnitColumns;
  // What the sums must be multiplied by.
  static constexpr float kSumFactor = kIsTiny ? Fp4Decoder::kShortfall / kTinyBoost : 1;
  static constexpr int kScratchBytes = kSharesWork ? 2 * kWarpSize * sizeof(OperandParams) : 0;

  __device__ WeightReader(const Gemm& gemm, uint32_t first, std::byte* scratch)
      : layout_(LayoutFor<Decoder>(gemm.matrices[0].scale_layout)),
        codes_(Opaque(first + Lane() * kQuadBytes)),
        row_params_(
            Opaque<uint32_t>(first + Tiles::kParamsStart + Half() * layout_.group_bytes +
                             Row() * 2 * (kKnown ? kFormat.scale_bytes() : sizeof(__half)))),
        row_zeros_(OpaqueIf<kHasZeros, uint32_t>(first + Tiles::kParamsStart +
                                                 kStripRows * sizeof(__half) + Row() * 2)),
        own_unit_(OpaqueIf<kSharesWork>(first + Tiles::kParamsStart + UnitOffset(Lane() % 4))),
        own_factors_(OpaqueIf<kSharesWork, uint32_t>(own_unit_ + Row() * sizeof(Pair))),
        own_bytes_(OpaqueIf<kSharesWork>(
            first + Tiles::kParamsStart + UnitOffset(Lane() / 2 % 4) + layout_.span_bytes +
            (kFormat.shift == Shift::kOffset ? Lane() % 2 * kStripRows : 0))),
        own_slot_(reinterpret_cast<OperandParams*>(scratch) + OpaqueIf<kSharesWork>(Lane())),
        row_slots_(reinterpret_cast<uint4*>(scratch) +
                   OpaqueIf<kSharesWork>((Half() * kWarpSize + Row() * 4) / 2)) {}

  // In 8 bits, before the tiles of a strip. Lanes whose OwnTile differs may name different ones.
  __device__ void Seek(const Gemm& gemm, int pair, int side) {
    if constexpr (kInBytes<Decoder>) {
      const Strip strip = StripOf(gemm, pair, side);
      const float* gains = gemm.matrices[strip.matrix].gains + strip.index * kStripRows + Row();
      gains_ = {gains[0], gains[kHalfStrip]};
    }
  }

  __device__ static int OwnTile() { return Lane() / kTileUnits % 2; }

  // The copies into the stage must have ended, with a barrier since that and since the last call.
  // `ScaleUnits` neighbouring units are in one group.
  template <int ScaleUnits = 1>
  __device__ void ReadParams(uint32_t stage, TileParams (&params)[2]) const {
    if constexpr (kSharesWork) {
      if (kKnown || kInBytes<Decoder> || !layout_.format.is_plain())
        return ShareParams(stage, params);
    }
    if constexpr (Decoder::kScaled) {
#pragma unroll
      for (int i = 0; i < 2 * kTileUnits; ++i) {
        UnitParams* of_tile = params[i / kTileUnits];
        const int unit = i % kTileUnits;
        of_tile[unit] = unit % ScaleUnits == 0 ? OwnParams(stage + UnitOffset(i)) : of_tile[0];
      }
    }
  }

  __device__ void Decode(uint32_t stage, int which, const TileParams& params,
                         uint4 (&octets)[kLaneOctets]) const {
    const LaneWords<Decoder::kBits> loaded(
        AtSharedAddress<uint4>(codes_ + stage + which * Tiles::kCodeBytes), Lane());
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      const auto of_row = [i](Pair rows) {
        return AsPair(i % 2 == 0 ? __low2half2(AsHalves(rows)) : __high2half2(AsHalves(rows)));
      };
      octets[i] =
          Octet(loaded.words, i, of_row(params[i / 2].scales), of_row(params[i / 2].shifts));
    }
  }

 private:
  // An opaque value is worked out even if nothing uses it.
  template <bool IsUsed, typename T>
  __device__ static T OpaqueIf(T value) {
    return IsUsed ? Opaque(value) : value;
  }

  __device__ static int Lane() { return threadIdx.x % kWarpSize; }
  __device__ static int Row() { return Lane() / 4; }
  // The half of a unit that has this lane's octets, if halves have groups of their own.
  __device__ int Half() const { return layout_.half_groups() ? Lane() / 2 % 2 : 0; }

  // `unit` counts through both tiles.
  __device__ static int UnitOffset(int unit) { return unit * Tiles::kUnitBytes; }

  // `offset` is that of a stage and a unit.
  __device__ UnitParams OwnParams(uint32_t offset) const {
    UnitParams params = {};
    if constexpr (kFormat.scale_type == ScaleType::kF32) {
      params.wide_scales = *AtSharedAddress<float2>(row_params_ + offset);
      params.scales = AsPair(__float22half2_rn(params.wide_scales));
    } else if constexpr (kIsTiny) {
      params.scales = Multiply(Fp8Decoder::Two(*AtSharedAddress<uint16_t>(row_params_ + offset)),
                               AsPair(__float2half2_rn(kTinyBoost)));
    } else {
      params.scales = *AtSharedAddress<Pair>(row_params_ + offset);
      params.wide_scales = Widen<__half>(params.scales);
    }
    if constexpr (kHasZeros)
      params.shifts =
          __byte_perm(*AtSharedAddress<uint16_t>(row_zeros_ + offset), kTwo1024s, 0x5150);
    return params;
  }

  __device__ OperandParams Narrow(uint32_t stage, int half) const {
    if constexpr (kKnown) {
      return TwoLevels(AtSharedAddress<Pair>(own_factors_ + stage),
                       LoadTransposed(own_bytes_ + stage + half * layout_.group_bytes));
    } else {
      const auto* span = AtSharedAddress<std::byte>(own_unit_ + stage);
      const std::byte* group = span + layout_.span_bytes + half * layout_.group_bytes;
      ParamPair own(layout_.format, Decoder::kBits, Row(),
                    ParamWords(layout_.format, group, span, Row()));
      if constexpr (kInBytes<Decoder>) own.Amplify(gains_);
      return own.Narrow();
    }
  }

  // ParamPair::Narrow for both rows at once, in f16. `bytes` has their scales, then their offsets.
  __device__ static OperandParams TwoLevels(const Pair* factors, uint32_t bytes) {
    constexpr Pair kBiases = kTwo1024s + 0x00800080;
    const auto widen = [&](uint32_t selector) {
      return Subtract(__byte_perm(bytes, 0, selector) ^ kBiases, kBiases);
    };
    const Pair counts = widen(0x4140);
    const Pair scales = Multiply(counts, factors[0]);
    if constexpr (kFormat.shift == Shift::kNone) return {scales, 0};
    // The offset is for codes that are centred, and takes up what the scale's rounding moves the
    // centre by.
    const Pair middles = AsPair(__float2half2_rn(1 << (Decoder::kBits - 1)));
    const Pair lost = MultiplyAdd(counts, factors[0], AsPair(__hneg2(AsHalves(scales))));
    const Pair offsets = MultiplyAdd(widen(0x4342), factors[kHalfStrip], Multiply(scales, middles));
    return {scales, MultiplyAdd(lost, middles, offsets)};
  }

  // Each of a row's four lanes works out the parameters of one unit, and reads those of all.
  __device__ void ShareParams(uint32_t stage, TileParams (&params)[2]) const {
    *own_slot_ = Narrow(stage, 0);
    if (layout_.half_groups()) own_slot_[kWarpSize] = Narrow(stage, 1);
    __syncwarp();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const uint4 both = row_slots_[which];
      params[which][0].scales = both.x;
      params[which][0].shifts = both.y;
      params[which][1].scales = both.z;
      params[which][1].shifts = both.w;
    }
  }

  __device__ static uint4 Octet(const uint32_t* words, int octet, Pair scale, Pair shift) {
    uint4 values;
    if constexpr (kHasZeros) {
      values = {Decoder::Two(words, 4 * octet, shift), Decoder::Two(words, 4 * octet + 1, shift),
                Decoder::Two(words, 4 * octet + 2, shift),
                Decoder::Two(words, 4 * octet + 3, shift)};
    } else if constexpr (kIsTiny) {
      // The product of such a code and such a scale is exact.
      values = Decoder::Tiny(words, octet);
    } else {
      values = Decoder::Decode(words, octet);
    }
    if constexpr (!Decoder::kScaled || kScalesSums) return values;
    if constexpr (kKnown && kFormat.shift != Shift::kOffset) return Multiply(values, scale);
    return {MultiplyAdd(values.x, scale, shift), MultiplyAdd(values.y, scale, shift),
            MultiplyAdd(values.z, scale, shift), MultiplyAdd(values.w, scale, shift)};
  }

  const ScaleLayout layout_;
  // Addresses in the first stage. A decoder uses only some of them.
  const uint32_t codes_;
  const uint32_t row_params_;
  const uint32_t row_zeros_;
  const uint32_t own_unit_;
  const uint32_t own_factors_;
  const uint32_t own_bytes_;  // for LoadTransposed: each unit's scales, and then its offsets
  // Pointers, since nvcc 13.0 hangs on an AtSharedAddress that does not change in its loop.
  OperandParams* const own_slot_;
  const uint4* const row_slots_;
  float2 gains_;
};

}  // namespace bitsift::gpu
