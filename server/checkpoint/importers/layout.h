// The description of a quantized module that each importer gives, and its conversion to a
// QuantMatrix, which all importers share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/quant/quant_matrix.h"
#include "server/checkpoint/common/contents.h"
#include "server/checkpoint/importers/module.h"

namespace bitsift::checkpoint {

// Where a matrix's codes, scales and zero points lie in the checkpoint. The functions run only when
// the weight is imported, and may count on the checks of ModuleTensors::Take.
struct PackedLayout {
  // Fills rows [first, end). `first` is a multiple of 8, and several threads call at once.
  using RowFiller = std::function<void(int64_t first, int64_t end, QuantMatrix& matrix)>;

  int64_t slice_rows() const { return slices > 0 ? rows / slices : rows; }

  std::string type;  // for people
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t slices = 0;  // if not 0, `rows` are those of so many experts, stacked in one tensor
  QuantFormat format;
  RowFiller codes;  // in the order of the inputs
  RowFiller scales;
  std::function<std::vector<uint8_t>()> zero_points;  // [groups][rows], if there are any
  std::optional<StoredTensor> g_idx;                  // I32 [columns]: the group of each input
  std::optional<StoredTensor> input_scales;           // [columns]
  bool divides_inputs = false;                        // by `input_scales`, which otherwise multiply
};

// Fails if our back ends cannot run the layout's format.
absl::StatusOr<StoredWeight> WeightOf(PackedLayout layout, const ModuleTensors& module);

// The weights that share a scale.
struct ScaleBlock {
  int64_t rows = 1;
  int64_t columns = 1;
};

enum class ScaleOrder { kByRow, kByGroup };

// Takes the tensor `part`, which has a scale for each block, and sets the layout's `scales`, group
// size and scale type. A tensor of U8 holds E8M0 exponents. Every scale is multiplied by `factor`.
// Each slice of a stack has its own blocks.
absl::Status TakeScales(ModuleTensors& module, std::string_view part, ScaleBlock block,
                        PackedLayout& layout, float factor = 1,
                        ScaleOrder order = ScaleOrder::kByRow);

// Per-tensor scaling if the tensor `part` has one element for each slice, and otherwise
// per-channel: a scale a row. A stack may also have two, for an expert's gate and up matrices.
ScaleBlock TensorOrChannel(const ModuleTensors& module, std::string_view part,
                           const PackedLayout& layout);

// Copies rows that are packed as ours are, `stride` bytes apart, and XORs each byte with `flip`.
PackedLayout::RowFiller CopiedCodes(std::span<const std::byte> data, int64_t stride,
                                    uint8_t flip = 0);

// Takes a matrix or a stack of 8-bit integers or floats, and gives a layout that lacks its scales.
absl::StatusOr<PackedLayout> TakeByteCodes(ModuleTensors& module, ModuleTensors::Types types,
                                           std::string_view part = "weight");

// Takes a matrix of E2M1 codes, two to a byte, and gives a layout that lacks its scales.
absl::StatusOr<PackedLayout> TakeFp4Codes(ModuleTensors& module, std::string_view part);

// The narrowest integer codec with at least `bits` bits, which is from 1 to 8.
Codec IntegerCodec(int bits);

// Reads codes of up to 8 bits from a little-endian stream that holds at least as many.
void UnpackCodes(std::span<const std::byte> stream, int bits, std::span<uint8_t> codes);

}  // namespace bitsift::checkpoint
