// Copies tiles of weights from global to shared memory, with cp.async.
#pragma once

#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/gemm_decoders.cuh"

namespace bitsift::gpu {

inline constexpr int kQuadBytes = sizeof(uint4);

// A tile in shared memory: its codes, and then for each unit the factors of its span and the
// parameters of its group, or of both halves' groups, as they lie in the scale pack.
template <typename Decoder>
struct TileRecord {
  static constexpr int UnitBytes(const ScaleLayout& layout) {
    return layout.span_bytes + (layout.half_groups() ? 2 : 1) * layout.group_bytes;
  }

  static constexpr int kCodeBytes = Decoder::kBits * kQuadsForABit * kQuadBytes;
  // At most, both halves have f32 scales and zero points.
  static constexpr int kUnitBytes =
      kIsCommon<Decoder> ? UnitBytes(LayoutFor<Decoder>({})) : 2 * kStripRows * 5;
  static constexpr int kBytes = kCodeBytes + kTileUnits * kUnitBytes;
};

// A warp's copies from a pair of strips. The two sides' records lie `SideRecords` apart.
template <typename Decoder, int SideRecords = 1>
class WeightLoader {
 public:
  __device__ WeightLoader(const Gemm& gemm, uint32_t first_record)
      : gemm_(gemm),
        codes_slot_(Opaque(first_record + Lane() * kQuadBytes)),
        params_slot_(Opaque(first_record + ParamSide() * kSideBytes + Record::kCodeBytes +
                            ParamUnit() * Record::kUnitBytes + ParamOffset())) {
    const ScaleLayout layout = LayoutFor<Decoder>(gemm.matrices[0].scale_layout);
    const bool copies_factors = ParamOffset() < layout.span_bytes;
    group_stride_ = (copies_factors ? 0 : layout.group_bytes) / kQuadBytes;
    if constexpr (kUnitGroups > 0) group_stride_ *= kTileUnits * kUnitGroups;
    span_stride_ = (copies_factors ? layout.span_stride : layout.span_bytes) / kQuadBytes;
    params_left_ = Record::UnitBytes(layout) - ParamOffset();
  }

  __device__ void Seek(int pair, const Pass& pass) {
    // Or else all that follows from the lane would hold registers between two calls.
    const int lane = Opaque(Lane());
    const std::byte* pack = nullptr;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(gemm_, pair, side);
      const PackedMatrix matrix = gemm_.matrices[strip.matrix].Moved(OffsetOf(gemm_, pass, side));
      codes_[side] = Opaque(TileCodes<Decoder>(matrix, strip.index, 0) + lane);
      // For the epilogue.
      PrefetchToL2(matrix.factors + strip.index * kStripRows);
      if (side == 0 || ParamSide(lane) == 1) pack = ScalePackOf(matrix, strip.index);
    }
    const int skipped = kUnitGroups > 0 ? ParamUnit(lane) * group_stride_ / kTileUnits : 0;
    params_ = Opaque(reinterpret_cast<const uint4*>(pack) + skipped + lane % kUnitLanes);
  }

  // Starts to copy a tile of both strips. `stage` is added to the records' addresses.
  __device__ void Load(uint32_t stage, uint32_t tile) const {
    if constexpr (Decoder::kScaled) LoadParams(stage, tile);
    constexpr int kQuads = Record::kCodeBytes / kQuadBytes;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint4* from = codes_[side] + uint64_t{tile} * (Decoder::kStoredBits * kQuadsForABit);
#pragma unroll
      for (int i = 0; i < kQuads; i += kWarpSize) {
        CopyAsyncIf(i + kWarpSize <= kQuads || i + Lane() < kQuads,
                    codes_slot_ + stage + side * kSideBytes + i * kQuadBytes, from + i);
      }
    }
  }

 private:
  using Record = TileRecord<Decoder>;
  static constexpr int kSideBytes = SideRecords * Record::kBytes;
  // 0 unless the decoder knows the size of a group.
  static constexpr int kUnitGroups = [] {
    constexpr ScaleLayout kLayout = LayoutFor<Decoder>({});
    return kLayout.half_groups() ? 2 : kLayout.span_bytes > 0 ? 1 : 0;
  }();
  // Each unit of each side has so many lanes to copy its parameters, whatever their format.
  static constexpr int kUnitLanes = kWarpSize / (2 * kTileUnits);

  __device__ static int Lane() { return threadIdx.x % kWarpSize; }
  __device__ static int ParamSide(int lane = Lane()) { return lane / (kTileUnits * kUnitLanes); }
  __device__ static int ParamUnit(int lane = Lane()) { return lane / kUnitLanes % kTileUnits; }
  __device__ static int ParamOffset() { return Lane() % kUnitLanes * kQuadBytes; }

  __device__ void LoadParams(uint32_t stage, uint32_t tile) const {
    // With groups of a known size, Seek has added those of the lane's unit within its tile.
    uint32_t quads =
        group_stride_ * (kUnitGroups > 0 ? tile
                                         : GroupOfUnit(gemm_.matrices[0].group_reciprocal,
                                                       tile * kTileUnits + ParamUnit()));
    if (!kKnowsFormat<Decoder> || LayoutFor<Decoder>({}).span_bytes > 0)
      quads += tile / (kSpanUnits / kTileUnits) * span_stride_;
    const auto* from = reinterpret_cast<const std::byte*>(params_ + quads);
#pragma unroll
    for (int done = 0; done < Record::kUnitBytes; done += kUnitLanes * kQuadBytes)
      CopyAsyncIf(done < params_left_, params_slot_ + stage + done, from + done);
  }

  const Gemm& gemm_;
  const uint32_t codes_slot_;
  const uint32_t params_slot_;
  uint32_t group_stride_;  // in quads; of a tile's groups if their size is known
  uint32_t span_stride_;
  int params_left_;
  const uint4* codes_[2] = {};
  const uint4* params_ = nullptr;
};

}  // namespace bitsift::gpu
