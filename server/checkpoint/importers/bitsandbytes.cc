// The 4-bit formats of bitsandbytes. The matrix is one run of codes, the first of each byte in its
// high nibble, and a block of that run shares a scale, even across the end of a row. The scales
// (absmax) may be "nested", or double-quantized: 8-bit codes themselves, with a table, scales and
// an offset of their own.
#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

struct BlockScales {
  float At(int64_t block) const {
    if (nested_size == 0) return ElementAt<float>(absmax.data, block);
    // The product of two floats is exact as a double, so this rounds as the library does, and no
    // compiler can fuse it with the sum.
    const double code = ElementAt<float>(nested_table.data, ElementAt<uint8_t>(absmax.data, block));
    return static_cast<float>(code * ElementAt<float>(nested_absmax.data, block / nested_size)) +
           offset;
  }

  int64_t size = 0;
  StoredTensor absmax;
  int64_t nested_size = 0;  // 0 unless nested
  StoredTensor nested_table;
  StoredTensor nested_absmax;
  float offset = 0;
};

void FillNibbles(std::span<const std::byte> stored, int64_t first, int64_t end,
                 QuantMatrix& matrix) {
  for (int64_t row = first; row < end; ++row) {
    std::ranges::transform(stored.subspan(row * matrix.row_bytes(), matrix.row_bytes()),
                           matrix.mutable_codes(row).begin(),
                           [](std::byte two) { return two << 4 | two >> 4; });
  }
}

void FillBlockScales(const BlockScales& blocks, int64_t first, int64_t end, QuantMatrix& matrix) {
  for (int64_t row = first; row < end; ++row) {
    int64_t weight = row * matrix.columns();
    for (float& scale : matrix.mutable_scales<float>(row)) {
      scale = blocks.At(weight / blocks.size);
      weight += matrix.format().group_size;
    }
  }
}

absl::StatusOr<int64_t> GetSize(const Json& state, const char* key) {
  ASSIGN_OR_RETURN(const int64_t size, GetMember<int64_t>(state, key));
  if (size >= 1 && size <= kWholeRow) return size;
  return Invalid("\"%s\" must be from 1 to %d, got %d", key, kWholeRow, size);
}

absl::StatusOr<BlockScales> TakeBlockScales(ModuleTensors& module, const Json& state,
                                            int64_t weights) {
  BlockScales blocks;
  ASSIGN_OR_RETURN(blocks.size, GetSize(state, "blocksize"));
  const int64_t count = CeilDiv(weights, blocks.size);
  const bool nested = IsSet(state, "nested_blocksize");
  ASSIGN_OR_RETURN(blocks.absmax, module.Take("weight.absmax", {nested ? "U8" : "F32"}, {count}));
  if (!nested) return blocks;
  ASSIGN_OR_RETURN(blocks.nested_size, GetSize(state, "nested_blocksize"));
  ASSIGN_OR_RETURN(blocks.nested_table, module.Take("weight.nested_quant_map", {"F32"}, {256}));
  ASSIGN_OR_RETURN(blocks.nested_absmax, module.Take("weight.nested_absmax", {"F32"},
                                                     {CeilDiv(count, blocks.nested_size)}));
  ASSIGN_OR_RETURN(const double offset, GetMember<double>(state, "nested_offset"));
  blocks.offset = static_cast<float>(offset);
  return blocks;
}

absl::Status CheckTable(ModuleTensors& module, const std::array<float, 16>& ours) {
  ASSIGN_OR_RETURN(const StoredTensor table, module.Take("weight.quant_map", {"F32"}, {16}));
  for (int code = 0; code < 16; ++code) {
    if (FloatAt(table, code) == ours[code]) continue;
    return absl::UnimplementedError(
        absl::StrFormat("weight.quant_map gives code %d the value %.9g: expected %.9g", code,
                        FloatAt(table, code), ours[code]));
  }
  return absl::OkStatus();
}

absl::StatusOr<PackedLayout> TakeBitsandbytes(ModuleTensors& module) {
  constexpr const char* kFp4State = "weight.quant_state.bitsandbytes__fp4";
  constexpr const char* kNf4State = "weight.quant_state.bitsandbytes__nf4";
  const bool is_fp4 = module.Find(kFp4State) != nullptr;
  ASSIGN_OR_RETURN(const StoredTensor text,
                   module.Take(is_fp4 ? kFp4State : kNf4State, {"U8"}, {ModuleTensors::kAny}));
  const auto state =
      ParseSettings({reinterpret_cast<const char*>(text.data.data()), text.data.size()});
  RETURN_IF_ERROR(WithContext(state.status(), "weight.quant_state"));
  RETURN_IF_ERROR(CheckTable(module, is_fp4 ? kBnbFp4Values : kNf4Values));

  // Whatever type bnb_4bit_quant_storage names, the bytes are the same.
  ASSIGN_OR_RETURN(
      const StoredTensor codes,
      module.Take("weight", {"U8", "I8", "F16", "BF16", "F32"}, {ModuleTensors::kAny, 1}));
  const int64_t weights = 2 * std::ssize(codes.data);
  ASSIGN_OR_RETURN(const std::vector<int64_t> shape, GetList<int64_t>(**state, "shape"));
  if (shape.size() != 2 || shape[0] < 1 || weights % shape[0] != 0 ||
      weights / shape[0] != shape[1]) {
    return Invalid("the \"shape\" in weight.quant_state is not that of a matrix of %d weights",
                   weights);
  }
  ASSIGN_OR_RETURN(const BlockScales blocks, TakeBlockScales(module, **state, weights));
  return PackedLayout{.type = is_fp4 ? "bitsandbytes FP4" : "bitsandbytes NF4",
                      .rows = shape[0],
                      .columns = shape[1],
                      .format = {is_fp4 ? Codec::kBnbFp4 : Codec::kNf4,
                                 std::gcd(shape[1], blocks.size), ScaleType::kF32},
                      .codes = std::bind_front(FillNibbles, codes.data),
                      .scales = std::bind_front(FillBlockScales, blocks)};
}

}  // namespace

absl::StatusOr<Importer> BitsandbytesImporter(const Json& settings) {
  for (const char* key : {"load_in_8bit", "_load_in_8bit"}) {
    RETURN_IF_ERROR(RefuseIfSet(settings, key, "LLM.int8"));
  }
  RETURN_IF_ERROR(GetChoice(settings, "bnb_4bit_quant_type", {"nf4", "fp4"}).status());
  return Importer{.marker_tensors = {"weight.absmax"}, .take = TakeBitsandbytes};
}

}  // namespace bitsift::checkpoint
