// 8-bit floats with a scale for the tensor (AutoFP8), for each row (FBGEMM), or for each block
// (DeepSeek, transformers). The scale multiplies, even the one that is called weight_scale_inv.
#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "base/status.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

const ModuleTensors::Types kFp8Types = {"F8_E4M3", "F8_E5M2"};

absl::Status TakeFp8Scales(const std::vector<int64_t>& block, ModuleTensors& module,
                           std::string_view part, ScaleOrder order, PackedLayout& layout) {
  return TakeScales(
      module, part,
      block.empty() ? TensorOrChannel(module, part, layout) : ScaleBlock{block[0], block[1]},
      layout, 1, order);
}

absl::StatusOr<PackedLayout> TakeFp8(const std::vector<int64_t>& block, ModuleTensors& module) {
  ASSIGN_OR_RETURN(PackedLayout layout, TakeByteCodes(module, kFp8Types));
  const char* part = module.Find("weight_scale") != nullptr ? "weight_scale" : "weight_scale_inv";
  RETURN_IF_ERROR(TakeFp8Scales(block, module, part, ScaleOrder::kByRow, layout));
  return layout;
}

// Reads slices that have a row for each input, filling a cache line of each of our rows at a time.
PackedLayout::RowFiller TransposedBytes(std::span<const std::byte> data, int64_t slice_rows) {
  return [=](int64_t first, int64_t end, QuantMatrix& matrix) {
    const int64_t columns = matrix.columns();
    for (int64_t line = 0; line < columns; line += 64) {
      for (int64_t row = first; row < end; ++row) {
        const std::span<std::byte> codes = matrix.mutable_codes(row);
        const int64_t start = row / slice_rows * slice_rows * columns + row % slice_rows;
        for (int64_t column = line; column < std::min(line + 64, columns); ++column)
          codes[column] = data[start + column * slice_rows];
      }
    }
  };
}

class Fp8Stacks {
 public:
  explicit Fp8Stacks(std::vector<int64_t> block) : block_(std::move(block)) {}

  absl::StatusOr<PackedLayout> Take(ModuleTensors& module) {
    const bool transposed = IsTransposed(module);
    ASSIGN_OR_RETURN(PackedLayout layout, TakeByteCodes(module, kFp8Types, ""));
    if (transposed && layout.slices > 0) {
      const int64_t outputs = std::exchange(layout.columns, layout.slice_rows());
      layout.rows = layout.slices * outputs;
      layout.codes = TransposedBytes(module.taken().back(), outputs);
    }
    RETURN_IF_ERROR(TakeFp8Scales(block_, module, "scale_inv",
                                  transposed ? ScaleOrder::kByGroup : ScaleOrder::kByRow, layout));
    return layout;
  }

 private:
  // Qwen3-VL's stacks have a row for each input. Only a layer's two together show that, so the
  // answer is kept for the one that is taken second.
  bool IsTransposed(const ModuleTensors& module) {
    const ModuleTensors output = module.Sibling("down_proj");
    const StoredTensor* down = output.Find("");
    const StoredTensor* both = module.Sibling("gate_up_proj").Find("");
    if (down != nullptr && both != nullptr && down->shape.size() == 3 && both->shape.size() == 3 &&
        both->shape[1] == down->shape[2] && both->shape[2] / 2 == down->shape[1]) {
      transposed_.insert(output.name());
    }
    return transposed_.contains(output.name());
  }

  std::vector<int64_t> block_;
  std::set<std::string> transposed_;  // layers, by their down_proj
};

}  // namespace

absl::StatusOr<Importer> Fp8Importer(const Json& settings) {
  RETURN_IF_ERROR(GetChoice(settings, "fmt", {"e4m3", "e5m2", "float8_e4m3fn"}).status());
  RETURN_IF_ERROR(GetChoice(settings, "expert_dtype", {"fp8"}).status());
  RETURN_IF_ERROR(RefuseIfSet(settings, "weight_scale_semantics", "GPTQModel's dividing scales"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> block, GetBlockSize(settings, "weight_block_size"));
  return Importer{
      .marker_tensors = {"weight_scale", "weight_scale_inv"},
      .take = std::bind_front(TakeFp8, block),
      .stack_markers = {"scale_inv"},
      .take_stack = std::bind_front(&Fp8Stacks::Take, std::make_shared<Fp8Stacks>(block)),
      .quantizes_activations = true};
}

}  // namespace bitsift::checkpoint
