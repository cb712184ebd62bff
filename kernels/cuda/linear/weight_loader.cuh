// Copies tiles of weights from global to shared memory, with cp.async.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/gemm_decoders.cuh"

namespace bitsift::gpu {

inline constexpr int kQuadBytes = sizeof(uint4);

// Two tiles in shared memory: the codes of both, and then for each unit the factors of its span and
// the parameters of its group, or of both halves' groups, as they lie in the scale pack.
template <typename Decoder>
struct TwoTiles {
  static constexpr int UnitBytes(const ScaleLayout& layout) {
    return layout.span_bytes + (layout.half_groups() ? 2 : 1) * layout.group_bytes;
  }

  static constexpr int kCodeBytes = Decoder::kBits * kQuadsForABit * kQuadBytes;
  // At most, both halves have f32 scales and zero points.
  static constexpr int kUnitBytes =
      kIsCommon<Decoder> ? UnitBytes(LayoutFor<Decoder>({})) : 2 * kStripRows * 5;
  static constexpr int kParamsStart = 2 * kCodeBytes;
  static constexpr int kBytes =
      RoundUp(kParamsStart + 2 * kTileUnits * kUnitBytes, kSharedLineBytes);
  static_assert(kCodeBytes % kSharedLineBytes == 0);
};

// A warp's copies from a pair of strips, which share a TwoTiles, or else have neighbouring ones.
// Each half of the warp copies one side, and each half of that the parameters of one unit, whatever
// their format.
template <typename Decoder, bool SidesShare>
class WeightLoader {
 public:
  // `first` is the address of a TwoTiles.
  __device__ WeightLoader(const Gemm& gemm, uint32_t first) : gemm_(gemm) {
    const ScaleLayout layout = LayoutFor<Decoder>(gemm.matrices[0].scale_layout);
    const Lane lane(threadIdx.x);
    const uint32_t start = first + (SidesShare ? 0 : lane.side * Tiles::kBytes);
    const int which = SidesShare ? lane.side : 0;
    codes_slot_ = Opaque(start + which * Tiles::kCodeBytes + lane.code_offset);
    params_slot_ = Opaque(start + Tiles::kParamsStart +
                          (which * kTileUnits + lane.unit) * Tiles::kUnitBytes + lane.param_offset);
    params_left_ = Tiles::UnitBytes(layout) - lane.param_offset;
    const bool copies_factors = lane.param_offset < layout.span_bytes;
    group_stride_ = (copies_factors ? 0 : layout.group_bytes) * std::max(kTileGroups, 1);
    span_stride_ = copies_factors ? layout.span_stride : layout.span_bytes;
    unit_quarters_ = Opaque(4 * lane.unit);
  }

  __device__ void Seek(int pair, const Pass& pass) {
    // Or else all that follows from the lane would hold registers between two calls.
    const Lane lane(Opaque(threadIdx.x));
    const Strip strip = StripOf(gemm_, pair, lane.side);
    const PackedMatrix matrix =
        gemm_.matrices[strip.matrix].Moved(OffsetOf(gemm_, pass, lane.side));
    codes_ = reinterpret_cast<const std::byte*>(TileCodes<Decoder>(matrix, strip.index, 0)) +
             lane.code_offset;
    params_ = ScalePackOf(matrix, strip.index) +
              (lane.param_offset + (kTileGroups > 0 ? lane.unit * group_stride_ / kTileUnits : 0));
    // For the epilogue.
    PrefetchToL2(matrix.factors + strip.index * kStripRows);
  }

  // Starts to copy a tile of both strips. `stage` is added to the addresses. Sides that do not
  // share say `which` of their two tiles it becomes.
  __device__ void Load(uint32_t stage, uint32_t tile, int which = 0) const {
    if constexpr (Decoder::kScaled)
      LoadParams(stage + which * kTileUnits * Tiles::kUnitBytes, tile);
    constexpr int kStoredBytes = Decoder::kStoredBits * kQuadsForABit * kQuadBytes;
    LoadCodes(codes_slot_ + stage + which * Tiles::kCodeBytes, Indexed(codes_, tile, kStoredBytes));
  }

 private:
  using Tiles = TwoTiles<Decoder>;
  static constexpr int kSideLanes = kWarpSize / 2;
  static constexpr int kUnitLanes = kSideLanes / kTileUnits;
  // 0 unless the decoder knows the size of a group.
  static constexpr int kTileGroups = [] {
    constexpr ScaleLayout kLayout = LayoutFor<Decoder>({});
    return kTileUnits * (kLayout.half_groups() ? 2 : kLayout.span_bytes > 0 ? 1 : 0);
  }();

  struct Lane {
    __device__ explicit Lane(uint32_t thread)
        : side(thread / kSideLanes % 2),
          unit(thread / kUnitLanes % kTileUnits),
          code_offset(thread % kSideLanes * kQuadBytes),
          param_offset(thread % kUnitLanes * kQuadBytes) {}

    int side;
    uint32_t unit;
    uint32_t code_offset;
    int param_offset;
  };

  template <int Done = 0>
  __device__ static void LoadCodes(uint32_t to, const std::byte* from) {
    constexpr int kNext = Done + kSideLanes * kQuadBytes;
    if constexpr (kNext <= Tiles::kCodeBytes) {
      CopyAsyncAt<Done>(to, from);
    } else {
      CopyAsyncIf<Done>(Done + Lane(threadIdx.x).code_offset < Tiles::kCodeBytes, to, from);
    }
    if constexpr (kNext < Tiles::kCodeBytes) LoadCodes<kNext>(to, from);
  }

  __device__ void LoadParams(uint32_t stage, uint32_t tile) const {
    // As GroupOfUnit. With groups of a known size, Seek has added those of the lane's unit.
    const uint32_t index = kTileGroups > 0 ? tile
                                           : __umulhi(tile * tile_quarters_ + unit_quarters_,
                                                      gemm_.matrices[0].group_reciprocal);
    const std::byte* from = Indexed(params_, index, group_stride_);
    if (!kKnowsFormat<Decoder> || LayoutFor<Decoder>({}).span_bytes > 0)
      from = Indexed(from, tile / (kSpanUnits / kTileUnits), span_stride_);
    constexpr int kCopyBytes = kUnitLanes * kQuadBytes;
    static_assert(Tiles::kUnitBytes <= 2 * kCopyBytes);
    CopyAsyncIf<0>(params_left_ > 0, params_slot_ + stage, from);
    if constexpr (Tiles::kUnitBytes > kCopyBytes)
      CopyAsyncIf<kCopyBytes>(params_left_ > kCopyBytes, params_slot_ + stage, from);
  }

  const Gemm& gemm_;
  uint32_t codes_slot_;
  uint32_t params_slot_;
  int params_left_;
  uint32_t group_stride_;  // of all of a tile's groups, if their size is known
  uint32_t span_stride_;
  uint32_t unit_quarters_;
  // Opaque, which makes one instruction of a shift and an addition.
  const uint32_t tile_quarters_ = Opaque(4 * kTileUnits);
  const std::byte* codes_ = nullptr;
  const std::byte* params_ = nullptr;
};

}  // namespace bitsift::gpu
