// The order in which the GPU keeps a matrix.
#pragma once

#include <vector_types.h>

#include <memory>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/quant/scale_layout.h"
#include "kernels/random.h"

namespace bitsift::gpu {

// A matrix is cut into strips of 16 rows, the height of a tensor-core operand, and a strip into
// tiles of 64 columns. A tile is two units wide, and a unit has one scale and zero point in each
// row, or one for each half.
inline constexpr int kStripRows = 16;
inline constexpr int kUnitColumns = kScaleColumns;
inline constexpr int kTileUnits = 2;
inline constexpr int kTileColumns = kTileUnits * kUnitColumns;

// An octet is eight neighbouring codes of a row. Lane 4g + t of a warp holds four octets of a
// tile: columns 8t to 8t + 7 of rows g and g + 8 in the first unit, then the same in the second.
inline constexpr int kOctet = 8;
inline constexpr int kLaneOctets = 4;
inline constexpr int kHalfStrip = kStripRows / 2;

// An InputMap on the device. Either part may be null.
struct DeviceInputMap {
  int32_t* order = nullptr;
  float* scales = nullptr;

  constexpr bool empty() const { return order == nullptr && scales == nullptr; }
  constexpr int InputOf(int column) const { return order != nullptr ? order[column] : column; }
  constexpr float ScaleOf(int column) const { return scales != nullptr ? scales[column] : 1; }
};

// Rows and columns are padded to whole tiles with codes, scales and factors whose bits are zero.
// The pointers are those of the first slice of a stack. A slice is one block of memory.
struct PackedMatrix {
  // [strips][tiles][bits * 32 words], in the order that WordIndex and the codec's decoder give.
  uint4* codes = nullptr;
  // A scale pack for each strip, in which rows g and g + 8 have the lanes 2g and 2g + 1.
  std::byte* scale_packs = nullptr;
  ScaleLayout scale_layout;
  DeviceInputMap input_map;
  float* factors = nullptr;  // [strips * kStripRows]
  // [strips * kStripRows], if the matrix is multiplied in 8 bits: what brings each row's weights,
  // without their factor, to the range of that type.
  float* gains = nullptr;
  int rows = 0;
  int strips = 0;
  int tiles = 0;  // in a strip
  // 2^30 / (units in a group), rounded up: a multiplication finds the group of a unit.
  uint32_t group_reciprocal = 0;
  float largest_scale = 0;  // in magnitude; set only if RescoreOp can scan the upper plane
  int slices = 0;
  int64_t slice_bytes = 0;

  // The slice that starts this many bytes from the first, perhaps in other memory.
  BITSIFT_HOST_DEVICE PackedMatrix Moved(int64_t bytes) const {
    PackedMatrix moved = *this;
    moved.codes = Offset(codes, bytes);
    moved.scale_packs = Offset(scale_packs, bytes);
    if (input_map.order != nullptr) moved.input_map.order = Offset(input_map.order, bytes);
    if (input_map.scales != nullptr) moved.input_map.scales = Offset(input_map.scales, bytes);
    moved.factors = Offset(factors, bytes);
    if (gains != nullptr) moved.gains = Offset(gains, bytes);
    return moved;
  }

  template <typename T>
  BITSIFT_HOST_DEVICE static T* Offset(T* pointer, int64_t bytes) {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(pointer) + bytes);
  }
};

class PackedWeights final : public Weights {
 public:
  // Copies and reorders the slices, and waits for that. f32 weights are narrowed to f16. A power of
  // two moves into each row's factor, to keep them, and f32 and bf16 scales, in the range of f16.
  static absl::StatusOr<std::unique_ptr<Weights>> Create(const Queue& queue,
                                                         std::span<const QuantMatrix* const> slices,
                                                         Residence residence);

  static const PackedMatrix& Of(const Weights* weights) {
    return static_cast<const PackedWeights*>(weights)->matrix_;
  }

  // It may have narrower scales, and smaller groups, than Weights::format.
  static QuantFormat FormatOf(const Weights* weights) { return Of(weights).scale_layout.format; }

  PackedWeights(std::span<const QuantMatrix* const> slices, Buffer memory,
                const PackedMatrix& matrix)
      : Weights(slices), memory_(std::move(memory)), matrix_(matrix) {}

 private:
  Buffer memory_;
  PackedMatrix matrix_;
};

// The codes of some rows of a QuantMatrix in device memory, as that class lays them out.
struct SourceRows {
  const std::byte* codes = nullptr;
  int first = 0;  // a multiple of kStripRows
  int count = 0;
  int columns = 0;
  int64_t row_bytes = 0;
};

// Writes the strips of these rows. The matrix's factors must be in place.
void LaunchRepack(const Queue& queue, Codec codec, const SourceRows& source,
                  const PackedMatrix& matrix);

}  // namespace bitsift::gpu
