// AutoAWQ's GEMM layout. With N outputs and K inputs:
//
//   qweight  [K][N / 8]       a word holds the 4-bit codes of eight outputs
//   qzeros   [groups][N / 8]  a word holds the zero points of eight outputs
//   scales   [groups][N]
#include <algorithm>
#include <array>

#include "base/status.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

// AWQ interleaves a word's eight outputs: nibble i holds output kOutputOfNibble[i].
constexpr std::array kOutputOfNibble = {0, 2, 4, 6, 1, 3, 5, 7};

// Nibble j of word i becomes nibble i of word j, by swaps of ever smaller squares.
void TransposeNibbles(std::array<uint32_t, 8>& words) {
  const auto swap_squares = [&words](int size, uint32_t mask) {
    for (int i = 0; i < 8; ++i) {
      if ((i & size) != 0) continue;
      const uint32_t difference = (words[i] >> 4 * size ^ words[i + size]) & mask;
      words[i] ^= difference << 4 * size;
      words[i + size] ^= difference;
    }
  };
  swap_squares(4, 0x0000FFFF);
  swap_squares(2, 0x00FF00FF);
  swap_squares(1, 0x0F0F0F0F);
}

// Transposes qweight into rows [first, end), filling a cache line of each row at a time.
void FillAwqCodes(std::span<const std::byte> stored, int64_t first, int64_t end,
                  QuantMatrix& matrix) {
  constexpr int64_t kLineColumns = 128;
  const int64_t stride = matrix.rows() / 8;
  const int64_t columns = matrix.columns();
  for (int64_t line = 0; line < columns; line += kLineColumns) {
    for (int64_t row = first; row < end; row += 8) {
      std::array<std::byte*, 8> codes{};
      for (int i = 0; i < 8; ++i) codes[i] = matrix.mutable_codes(row + kOutputOfNibble[i]).data();
      for (int64_t column = line; column < std::min(line + kLineColumns, columns); column += 8) {
        std::array<uint32_t, 8> words{};
        for (int i = 0; i < 8; ++i) {
          words[i] = ElementAt<uint32_t>(stored, (column + i) * stride + row / 8);
        }
        TransposeNibbles(words);
        for (int i = 0; i < 8; ++i) std::memcpy(codes[i] + column / 2, &words[i], 4);
      }
    }
  }
}

std::vector<uint8_t> ReadAwqZeroPoints(std::span<const std::byte> stored) {
  std::vector<uint8_t> zeros(2 * stored.size());
  for (int64_t index = 0; index < std::ssize(stored) / 4; ++index) {
    const auto word = ElementAt<uint32_t>(stored, index);
    for (int i = 0; i < 8; ++i) zeros[8 * index + kOutputOfNibble[i]] = word >> 4 * i & 15;
  }
  return zeros;
}

absl::StatusOr<PackedLayout> TakeAwq(ModuleTensors& module) {
  ASSIGN_OR_RETURN(const StoredTensor codes,
                   module.Take("qweight", {"I32"}, {ModuleTensors::kAny, ModuleTensors::kAny}));
  ASSIGN_OR_RETURN(const StoredTensor zeros,
                   module.Take("qzeros", {"I32"}, {ModuleTensors::kAny, codes.shape[1]}));
  PackedLayout layout{.type = "AWQ 4-bit",
                      .rows = 8 * codes.shape[1],
                      .columns = codes.shape[0],
                      .format = {Codec::kInt4},
                      .codes = std::bind_front(FillAwqCodes, codes.data),
                      .zero_points = std::bind_front(ReadAwqZeroPoints, zeros.data)};
  const int64_t groups = zeros.shape[0];
  if (layout.columns % (8 * groups) != 0) {
    return Invalid("%d inputs do not make %d equal groups of a multiple of 8", layout.columns,
                   groups);
  }
  RETURN_IF_ERROR(
      TakeScales(module, "scales", {1, layout.columns / groups}, layout, 1, ScaleOrder::kByGroup));

  // An MLP with no gate has no matrix to fold AWQ's channel scales into, so AutoAWQ divides the
  // activation's output by them (ScaledActivation).
  ModuleTensors activation = module.Sibling("act");
  if (activation.Find("scales") != nullptr &&
      (module.name().ends_with(".dense_4h_to_h") || module.name().ends_with(".c_proj"))) {
    ASSIGN_OR_RETURN(layout.input_scales,
                     activation.TakeVector("scales", kFloatTypes, layout.columns));
    layout.divides_inputs = true;
  }
  return layout;
}

}  // namespace

absl::StatusOr<Importer> AwqImporter(const Json& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    RETURN_IF_ERROR(GetChoice(settings, key, {"gemm"}).status());
  }
  if (GetMember<std::string>(settings, "backend").value_or("") == "llm-awq") {
    return absl::UnimplementedError("\"backend\": \"llm-awq\" has a layout that is not supported");
  }
  RETURN_IF_ERROR(RefuseIfSet(settings, "rotation", "a rotation of the activations"));
  RETURN_IF_ERROR(RefuseIfSet(settings, "adapter", "a low-rank adapter"));
  for (const char* key : {"bits", "w_bit"}) {
    ASSIGN_OR_RETURN(const int64_t bits, GetMember<int64_t>(settings, key, 4));
    if (bits == 4) continue;
    return absl::UnimplementedError(
        absl::StrFormat("\"%s\": %d is not supported: expected 4", key, bits));
  }
  for (const char* key : {"group_size", "q_group_size"}) {
    RETURN_IF_ERROR(GetGroupSize(settings, key).status());
  }
  return Importer{.marker_tensors = {"qweight"}, .take = TakeAwq};
}

}  // namespace bitsift::checkpoint
