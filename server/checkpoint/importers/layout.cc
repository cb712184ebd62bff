#include "server/checkpoint/importers/layout.h"

#include <algorithm>
#include <array>

#include "base/check.h"
#include "base/status.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::checkpoint {
namespace {

// Rows are imported in tiles of this many. Where the checkpoint is transposed, a tile then reads
// whole cache lines, even of 4-bit codes.
constexpr int64_t kTileRows = 128;

// A tensor of scales, each of which serves some neighbouring rows.
struct ScaleGrid {
  int64_t IndexOf(int64_t row) const {
    return row / slice_rows * slice_stride + row % slice_rows / block_rows * row_stride;
  }

  StoredTensor tensor;
  int64_t slice_rows;
  int64_t slice_stride;
  int64_t block_rows;
  int64_t row_stride;
  int64_t group_stride;
};

template <typename Stored, typename Ours, typename Convert>
void CopyScales(const ScaleGrid& grid, int64_t first, int64_t end, QuantMatrix& matrix,
                Convert convert) {
  for (int64_t row = first; row < end; ++row) {
    int64_t index = grid.IndexOf(row);
    for (Ours& scale : matrix.mutable_scales<Ours>(row)) {
      scale = convert(ElementAt<Stored>(grid.tensor.data, index));
      index += grid.group_stride;
    }
  }
}

// E8M0 and bf16 have the same exponent field, but E8M0's least value is a subnormal bf16, and its
// greatest is NaN.
uint16_t E8m0ToBf16(uint8_t exponent) {
  return exponent << 7 | (exponent == 0 || exponent == 255 ? 0x40 : 0);
}

void FillScales(const ScaleGrid& grid, int64_t first, int64_t end, QuantMatrix& matrix) {
  const std::string& type = grid.tensor.dtype;
  if (type == "F32") {
    CopyScales<float, float>(grid, first, end, matrix, std::identity());
  } else if (type == "F16" || type == "BF16") {
    CopyScales<uint16_t, uint16_t>(grid, first, end, matrix, std::identity());
  } else if (type == "F8_E4M3") {
    CopyScales<uint8_t, uint8_t>(grid, first, end, matrix, std::identity());
  } else {
    CopyScales<uint8_t, uint16_t>(grid, first, end, matrix, E8m0ToBf16);
  }
}

ScaleType ScaleTypeOf(const std::string& dtype) {
  if (dtype == "F32") return ScaleType::kF32;
  if (dtype == "F16") return ScaleType::kF16;
  return dtype == "F8_E4M3" ? ScaleType::kE4m3 : ScaleType::kBf16;
}

// The permutation for act-order (desc_act): the inputs sorted by their group in g_idx. Empty if
// they are in order already.
absl::StatusOr<std::vector<int32_t>> SortedInputs(const StoredTensor& indices, int64_t columns,
                                                  int64_t group_size) {
  std::vector<int32_t> order(columns);
  std::vector<int64_t> members(CeilDiv(columns, group_size));
  for (int64_t input = 0; input < columns; ++input) {
    const auto group = ElementAt<int32_t>(indices.data, input);
    if (group < 0 || group >= std::ssize(members)) {
      return Invalid("g_idx puts input %d in group %d: expected 0 to %d", input, group,
                     members.size() - 1);
    }
    const int64_t size = std::min(group_size, columns - group * group_size);
    if (members[group] == size) {
      return Invalid("g_idx puts more than %d inputs in group %d: groups must be of one size", size,
                     group);
    }
    order[group * group_size + members[group]++] = static_cast<int32_t>(input);
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

absl::StatusOr<InputMap> InputMapOf(const PackedLayout& layout) {
  InputMap map;
  if (layout.g_idx) {
    ASSIGN_OR_RETURN(map.order,
                     SortedInputs(*layout.g_idx, layout.columns, layout.format.group_size));
  }
  for (int64_t column = 0; layout.input_scales && column < layout.columns; ++column) {
    const float scale = FloatAt(*layout.input_scales, map.InputOf(column));
    map.scales.push_back(layout.divides_inputs ? 1 / scale : scale);
  }
  return map;
}

void ReorderCodes(std::span<const int32_t> order, int64_t first, int64_t end, QuantMatrix& matrix) {
  std::vector<uint8_t> stored(order.size());
  std::vector<uint8_t> sorted(order.size());
  for (int64_t row = first; row < end; ++row) {
    UnpackCodes(matrix.codes(row), InfoOf(matrix.format().codec).bits, stored);
    std::ranges::transform(order, sorted.begin(),
                           [codes = stored.data()](int32_t input) { return codes[input]; });
    matrix.SetCodes(row, sorted);
  }
}

void CopyZeroPoints(std::span<const uint8_t> zeros, int64_t first, int64_t end,
                    QuantMatrix& matrix) {
  const int64_t rows = matrix.rows();
  for (int64_t row = first; row < end; ++row) {
    const std::span<uint8_t> ours = matrix.mutable_shifts<uint8_t>(row);
    for (int64_t group = 0; group < std::ssize(ours); ++group) {
      ours[group] = zeros[group * rows + row];
    }
  }
}

absl::StatusOr<QuantMatrix> Import(const PackedLayout& layout, ThreadPool& pool) {
  ASSIGN_OR_RETURN(InputMap map, InputMapOf(layout));
  const std::vector<uint8_t> zeros =
      layout.zero_points ? layout.zero_points() : std::vector<uint8_t>();
  QuantMatrix matrix(layout.format, layout.rows, layout.columns);
  pool.ParallelFor(layout.rows, kTileRows, [&](int64_t begin, int64_t last, int /*thread*/) {
    for (int64_t first = begin; first < last; first += kTileRows) {
      const int64_t end = std::min(first + kTileRows, last);
      layout.codes(first, end, matrix);
      if (!map.order.empty()) ReorderCodes(map.order, first, end, matrix);
      layout.scales(first, end, matrix);
      if (!zeros.empty()) CopyZeroPoints(zeros, first, end, matrix);
    }
  });
  matrix.set_input_map(std::move(map));
  return matrix;
}

}  // namespace

absl::StatusOr<StoredWeight> WeightOf(PackedLayout layout, const ModuleTensors& module) {
  if (layout.columns > kWholeRow) {
    return Invalid("it has %d inputs, and the limit is %d", layout.columns, kWholeRow);
  }
  if (layout.format.group_size % kGroupQuantum != 0) {
    return absl::UnimplementedError(
        absl::StrFormat("groups of %d weights are not supported: expected a multiple of %d",
                        layout.format.group_size, kGroupQuantum));
  }
  if (layout.zero_points) layout.format.shift = Shift::kZeroPoint;
  RETURN_IF_ERROR(CheckFormat(layout.format));
  StoredWeight weight{.type = layout.type,
                      .shape = {layout.slice_rows(), layout.columns},
                      .never_transposed = true,
                      .format = layout.format,
                      .may_map_inputs = layout.g_idx || layout.input_scales,
                      .data = module.taken()};
  if (layout.slices > 0) weight.shape.insert(weight.shape.begin(), layout.slices);
  weight.import = [layout = std::move(layout)](ThreadPool& pool) { return Import(layout, pool); };
  return weight;
}

absl::Status TakeScales(ModuleTensors& module, std::string_view part, ScaleBlock block,
                        PackedLayout& layout, float factor, ScaleOrder order) {
  if (block.rows < 1 || block.columns < 1) {
    return Invalid("expected at least 1 x 1 weights for a scale, got %d x %d", block.rows,
                   block.columns);
  }
  const int64_t rows = layout.slice_rows();
  const int64_t scale_rows = CeilDiv(rows, std::min(block.rows, rows));
  const int64_t groups = CeilDiv(layout.columns, std::min(block.columns, layout.columns));
  const bool by_row = order == ScaleOrder::kByRow;
  const ModuleTensors::Types types = {"F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8"};
  std::vector<int64_t> shape = {by_row ? scale_rows : groups, by_row ? groups : scale_rows};
  if (layout.slices > 0) shape.insert(shape.begin(), layout.slices);
  const bool is_vector = groups == 1 && (layout.slices == 0 || scale_rows == 1);
  ASSIGN_OR_RETURN(const StoredTensor tensor,
                   is_vector ? module.TakeVector(part, types, layout.rows / rows * scale_rows)
                             : module.Take(part, types, shape));
  const ScaleGrid grid{.tensor = tensor,
                       .slice_rows = rows,
                       .slice_stride = scale_rows * groups,
                       .block_rows = block.rows,
                       .row_stride = by_row ? groups : 1,
                       .group_stride = by_row ? 1 : scale_rows};
  layout.format.group_size = groups == 1 ? kWholeRow : block.columns;

  // A per-channel scale becomes the row's factor, which leaves the format that has the fastest
  // kernels.
  const bool as_factor = groups == 1 && std::ranges::count(kFloatTypes, tensor.dtype) > 0;
  layout.format.scale_type = as_factor ? ScaleType::kF16 : ScaleTypeOf(tensor.dtype);
  layout.scales = [=](int64_t first, int64_t end, QuantMatrix& matrix) {
    if (!as_factor) FillScales(grid, first, end, matrix);
    for (int64_t row = first; row < end; ++row) {
      if (as_factor) matrix.mutable_scales(row)[0] = FloatToF16(1);
      matrix.set_row_factor(row,
                            factor * (as_factor ? FloatAt(grid.tensor, grid.IndexOf(row)) : 1));
    }
  };
  return absl::OkStatus();
}

ScaleBlock TensorOrChannel(const ModuleTensors& module, std::string_view part,
                           const PackedLayout& layout) {
  const StoredTensor* scales = module.Find(part);
  const int64_t count = scales != nullptr ? ElementsOf(*scales) : 0;
  const int64_t rows = layout.slice_rows();
  if (count == layout.rows / rows) return {rows, layout.columns};
  const bool by_half = layout.slices > 0 && count == 2 * layout.slices && rows % 2 == 0;
  return {by_half ? rows / 2 : 1, layout.columns};
}

PackedLayout::RowFiller CopiedCodes(std::span<const std::byte> data, int64_t stride, uint8_t flip) {
  return [=](int64_t first, int64_t end, QuantMatrix& matrix) {
    for (int64_t row = first; row < end; ++row) {
      std::ranges::transform(data.subspan(row * stride, matrix.row_bytes()),
                             matrix.mutable_codes(row).begin(),
                             [flip](std::byte codes) { return codes ^ std::byte{flip}; });
    }
  };
}

absl::StatusOr<PackedLayout> TakeByteCodes(ModuleTensors& module, ModuleTensors::Types types,
                                           std::string_view part) {
  const StoredTensor* found = module.Find(part);
  const bool is_stack = found != nullptr && found->shape.size() == 3;
  ASSIGN_OR_RETURN(
      const StoredTensor codes,
      module.Take(part, types, std::vector<int64_t>(is_stack ? 3 : 2, ModuleTensors::kAny)));
  const int64_t columns = codes.shape.back();
  const bool is_integer = codes.dtype == "I8";
  const Codec floats = codes.dtype == "F8_E5M2" ? Codec::kFp8E5m2 : Codec::kFp8;
  return PackedLayout{.type = is_integer ? "INT8" : "FP8",
                      .rows = ElementsOf(codes) / columns,
                      .columns = columns,
                      .slices = is_stack ? codes.shape[0] : 0,
                      .format = {is_integer ? Codec::kInt8 : floats},
                      .codes = CopiedCodes(codes.data, columns, is_integer ? 0x80 : 0)};
}

absl::StatusOr<PackedLayout> TakeFp4Codes(ModuleTensors& module, std::string_view part) {
  ASSIGN_OR_RETURN(const StoredTensor codes,
                   module.Take(part, {"U8"}, {ModuleTensors::kAny, ModuleTensors::kAny}));
  return PackedLayout{.rows = codes.shape[0],
                      .columns = 2 * codes.shape[1],
                      .format = {Codec::kFp4},
                      .codes = CopiedCodes(codes.data, codes.shape[1])};
}

Codec IntegerCodec(int bits) {
  DCHECK(bits >= 1 && bits <= 8);
  constexpr std::array kCodecs = {Codec::kInt2, Codec::kInt2, Codec::kInt3, Codec::kInt4,
                                  Codec::kInt5, Codec::kInt6, Codec::kInt8, Codec::kInt8};
  return kCodecs[bits - 1];
}

void UnpackCodes(std::span<const std::byte> stream, int bits, std::span<uint8_t> codes) {
  DCHECK(codes.size() * bits <= 8 * stream.size());
  // Eight codes fill a whole number of bytes. They are read as one word, and spread to a byte each
  // in three steps: by fours, by twos and by ones.
  const auto low = [bits](int count) { return (uint64_t{1} << count * bits) - 1; };
  const uint64_t four = low(4);
  const uint64_t twos = low(2) * 0x0000000100000001;
  const uint64_t ones = low(1) * 0x0001000100010001;
  size_t done = 0;
  for (size_t at = 0; at + 8 <= stream.size() && done + 8 <= codes.size(); at += bits, done += 8) {
    auto eight = ElementAt<uint64_t>(stream.subspan(at), 0);
    eight = (eight & four) | (eight >> 4 * bits & four) << 32;
    eight = (eight & twos) | (eight >> 2 * bits & twos) << 16;
    eight = (eight & ones) | (eight >> bits & ones) << 8;
    std::memcpy(&codes[done], &eight, 8);
  }
  for (; done < codes.size(); ++done) codes[done] = ReadCode(stream.data(), bits, done);
}

}  // namespace bitsift::checkpoint
