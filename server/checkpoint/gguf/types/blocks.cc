#include "server/checkpoint/gguf/types/blocks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/quant/float_formats.h"
#include "server/checkpoint/gguf/types/codebook_blocks.h"
#include "server/checkpoint/gguf/types/scalar_blocks.h"
#include "server/checkpoint/gguf/types/ternary_blocks.h"

namespace bitsift::checkpoint {
namespace {

template <typename Block>
constexpr int kBlockWeights = [] {
  if constexpr (requires { Block::kWeights; }) return int64_t{Block::kWeights};
  return Block::kFormat.span_factors() > 0 ? kSpanColumns : Block::kFormat.group_size;
}();

template <typename Block>
void ImportRow(const std::byte* stored, std::span<uint8_t> codes, QuantMatrix& matrix,
               int64_t row) {
  constexpr QuantFormat kFormat = Block::kFormat;
  constexpr int64_t kGroups = kBlockWeights<Block> / kFormat.group_size;
  blocks::Target target = {codes.data(), matrix.mutable_scales<std::byte>(row).data(),
                           matrix.mutable_shifts<std::byte>(row).data(),
                           matrix.mutable_span_factors(row).data()};
  for (size_t i = 0; i < codes.size() / kBlockWeights<Block>; ++i) {
    Block block;
    std::memcpy(&block, stored + i * sizeof(Block), sizeof(Block));
    block.Write(target);
    target.codes += kBlockWeights<Block>;
    target.scales += kGroups * kFormat.scale_bytes();
    target.shifts += kGroups * kFormat.shift_bytes();
    target.span_factors += kFormat.span_factors();
  }
  matrix.SetCodes(row, codes);
  if constexpr (requires { Block::kRowFactor; }) matrix.set_row_factor(row, Block::kRowFactor);
}

void CopyRow(const std::byte* values, std::span<uint8_t> /*codes*/, QuantMatrix& matrix,
             int64_t row) {
  std::memcpy(matrix.mutable_codes(row).data(), values, matrix.row_bytes());
  std::ranges::fill(matrix.mutable_scales(row), FloatToF16(1));
}

template <typename Block, int Size>
constexpr GgmlType Describe(uint32_t id, std::string_view name) {
  static_assert(sizeof(Block) == Size);
  return {id, name, kBlockWeights<Block>, Size, Block::kFormat, ImportRow<Block>};
}

constexpr std::array kTypes = {
    GgmlType{0, "F32", 1, 4, {Codec::kF32}, CopyRow},
    GgmlType{1, "F16", 1, 2, {Codec::kF16}, CopyRow},
    GgmlType{30, "BF16", 1, 2, {Codec::kBf16}, CopyRow},
    GgmlType{43, "F8_E4M3", 1, 1, {Codec::kFp8, kWholeRow}, CopyRow},
    Describe<blocks::Q40, 18>(2, "Q4_0"),
    Describe<blocks::Q41, 20>(3, "Q4_1"),
    Describe<blocks::Q50, 22>(6, "Q5_0"),
    Describe<blocks::Q51, 24>(7, "Q5_1"),
    Describe<blocks::Q80, 34>(8, "Q8_0"),
    Describe<blocks::Q2K, 84>(10, "Q2_K"),
    Describe<blocks::Q3K, 110>(11, "Q3_K"),
    Describe<blocks::Q4K, 144>(12, "Q4_K"),
    Describe<blocks::Q5K, 176>(13, "Q5_K"),
    Describe<blocks::Q6K, 210>(14, "Q6_K"),
    Describe<blocks::Iq4Nl, 18>(20, "IQ4_NL"),
    Describe<blocks::Iq4Xs, 136>(23, "IQ4_XS"),
    Describe<blocks::Mxfp4, 17>(39, "MXFP4"),
    Describe<blocks::Nvfp4, 36>(40, "NVFP4"),
    Describe<blocks::Iq1S, 50>(19, "IQ1_S"),
    Describe<blocks::Iq1M, 56>(29, "IQ1_M"),
    Describe<blocks::Iq2Xxs, 66>(16, "IQ2_XXS"),
    Describe<blocks::Iq2Xs, 74>(17, "IQ2_XS"),
    Describe<blocks::Iq2S, 82>(22, "IQ2_S"),
    Describe<blocks::Iq3Xxs, 98>(18, "IQ3_XXS"),
    Describe<blocks::Iq3S, 110>(21, "IQ3_S"),
    Describe<blocks::Tq10, 54>(34, "TQ1_0"),
    Describe<blocks::Tq20, 66>(35, "TQ2_0"),
    Describe<blocks::Q10, 18>(41, "Q1_0"),
    Describe<blocks::Q20, 18>(42, "Q2_0"),
};

constexpr std::pair<uint32_t, const char*> kOtherTypes[] = {
    {9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"},       {25, "I16"},      {26, "I32"},
    {27, "I64"}, {28, "F64"},  {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}};

}  // namespace

absl::StatusOr<const GgmlType*> FindGgmlType(uint32_t id) {
  const auto* type = std::ranges::find(kTypes, id, &GgmlType::id);
  if (type != kTypes.end()) return type;
  std::string name = std::to_string(id);
  for (const auto& [other_id, other_name] : kOtherTypes) {
    if (other_id == id) name = other_name;
  }
  std::string known;
  for (const GgmlType& each : kTypes) known.append(known.empty() ? "" : ", ").append(each.name);
  return absl::UnimplementedError(
      absl::StrFormat("the type %s is not supported: expected one of %s", name, known));
}

QuantMatrix ImportBlocks(const GgmlType& type, int64_t rows, int64_t columns,
                         absl::FunctionRef<const std::byte*(int64_t row)> blocks_of,
                         ThreadPool& pool) {
  constexpr int64_t kGrainWeights = 1 << 16;
  QuantMatrix matrix(type.format, rows, columns);
  pool.ParallelFor(rows, CeilDiv(kGrainWeights, columns), [&](int64_t begin, int64_t end, int) {
    std::vector<uint8_t> codes(columns);
    for (int64_t row = begin; row < end; ++row) type.import_row(blocks_of(row), codes, matrix, row);
  });
  return matrix;
}

}  // namespace bitsift::checkpoint
