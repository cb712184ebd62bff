// Each struct is a block as the file has it. `d` is the block's scale, in f16. In the K-quants a
// super-block of 256 weights has groups with integer scales, which `d` multiplies, and perhaps
// integer mins, which `dmin` multiplies.

#include "server/checkpoint/gguf/blocks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/status.h"

namespace bitsift::checkpoint {
namespace {

template <int Size>
using Bytes = std::array<uint8_t, Size>;

constexpr QuantFormat TwoLevel(Codec codec, int group_size, Shift shift = Shift::kNone) {
  return {codec, group_size, ScaleType::kTwoLevel, shift};
}

// Where a block's parts go in a row of a QuantMatrix.
struct Target {
  uint8_t* codes;
  std::byte* scales;
  std::byte* shifts;
  uint16_t* span_factors;

  void SetScale(uint16_t bits) const { std::memcpy(scales, &bits, sizeof(bits)); }
  void SetOffset(uint16_t bits) const { std::memcpy(shifts, &bits, sizeof(bits)); }
  void SetSubScale(int group, int scale) const { scales[group] = static_cast<std::byte>(scale); }
  void SetSubOffset(int group, int offset) const { shifts[group] = static_cast<std::byte>(offset); }

  // GGUF subtracts dmin times a group's min and a QuantMatrix adds, so the sign of dmin is flipped.
  void SetSpanFactors(uint16_t d, uint16_t dmin) const {
    span_factors[0] = d;
    span_factors[1] = dmin ^ 0x8000;
  }
};

// Unpacks fields of `Bits` bits into `codes`, at bit `At` of each code. A run of `Run` bytes has
// the fields of `Run` neighbouring codes in its lowest bits, those of the next `Run` codes in the
// bits above, and so on.
template <int Bits, int Run, int At = 0, size_t Size>
void AddFields(const std::array<uint8_t, Size>& bytes, uint8_t* __restrict codes) {
  for (size_t start = 0; start < Size; start += Run) {
    for (int shift = 0; shift < 8; shift += Bits, codes += Run) {
      for (int i = 0; i < Run; ++i) {
        const int field = bytes[start + i] >> shift & ((1 << Bits) - 1);
        codes[i] = (At == 0 ? 0 : codes[i]) | field << At;
      }
    }
  }
}

struct Q40 {
  static constexpr QuantFormat kFormat = {Codec::kInt4, 32};
  uint16_t d;
  Bytes<16> low;

  void Write(const Target& target) const {
    target.SetScale(d);
    AddFields<4, 16>(low, target.codes);
  }
};

struct Iq4Nl : Q40 {
  static constexpr QuantFormat kFormat = {Codec::kIq4, 32};
};

struct Q41 {
  static constexpr QuantFormat kFormat = {Codec::kInt4, 32, ScaleType::kF16, Shift::kOffset};
  uint16_t d;
  uint16_t offset;
  Bytes<16> low;

  void Write(const Target& target) const {
    target.SetScale(d);
    target.SetOffset(offset);
    AddFields<4, 16>(low, target.codes);
  }
};

struct Q50 {
  static constexpr QuantFormat kFormat = {Codec::kInt5, 32};
  uint16_t d;
  Bytes<4> high;
  Bytes<16> low;

  void Write(const Target& target) const {
    target.SetScale(d);
    AddFields<4, 16>(low, target.codes);
    AddFields<1, 1, 4>(high, target.codes);
  }
};

struct Q51 {
  static constexpr QuantFormat kFormat = {Codec::kInt5, 32, ScaleType::kF16, Shift::kOffset};
  uint16_t d;
  uint16_t offset;
  Bytes<4> high;
  Bytes<16> low;

  void Write(const Target& target) const {
    Q50{d, high, low}.Write(target);
    target.SetOffset(offset);
  }
};

struct Q80 {
  static constexpr QuantFormat kFormat = {Codec::kInt8, 32};
  uint16_t d;
  Bytes<32> values;  // signed

  void Write(const Target& target) const {
    target.SetScale(d);
    std::ranges::transform(values, target.codes, [](uint8_t value) { return value ^ 0x80; });
  }
};

struct Mxfp4 {
  static constexpr QuantFormat kFormat = {Codec::kFp4, 32, ScaleType::kBf16};
  uint8_t exponent;
  Bytes<16> low;

  // The scale is 2^(exponent - 127), which at 0 is a subnormal bf16. An exponent of 255 is not
  // finite.
  void Write(const Target& target) const {
    target.SetScale(exponent == 0 ? 0x40 : exponent << 7);
    AddFields<4, 16>(low, target.codes);
  }
};

struct Q2K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt2, 16, Shift::kOffset);
  Bytes<16> scales_and_mins;
  Bytes<64> low;
  uint16_t d;
  uint16_t dmin;

  void Write(const Target& target) const {
    target.SetSpanFactors(d, dmin);
    for (int group = 0; group < 16; ++group) {
      target.SetSubScale(group, scales_and_mins[group] & 15);
      target.SetSubOffset(group, scales_and_mins[group] >> 4);
    }
    AddFields<2, 32>(low, target.codes);
  }
};

struct Q3K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt3, 16);
  Bytes<32> high;
  Bytes<64> low;
  Bytes<8> scales_low;
  Bytes<4> scales_high;
  uint16_t d;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    Bytes<16> scales;
    AddFields<4, 8>(scales_low, scales.data());
    AddFields<2, 4, 4>(scales_high, scales.data());
    for (int group = 0; group < 16; ++group) target.SetSubScale(group, scales[group] - 32);
    AddFields<2, 32>(low, target.codes);
    AddFields<1, 32, 2>(high, target.codes);
  }
};

struct Q4K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt4, 32, Shift::kOffset);
  uint16_t d;
  uint16_t dmin;
  // Eight scales and eight mins of six bits. Bytes 0-3 and 4-7 have the first four scales and mins
  // in their low six bits. The last four of each have their low bits in the nibbles of bytes 8-11,
  // and their top two bits at the top of bytes 0-7.
  Bytes<12> scales_and_mins;
  Bytes<128> low;

  void Write(const Target& target) const {
    target.SetSpanFactors(d, dmin);
    for (int i = 0; i < 4; ++i) {
      target.SetSubScale(i, scales_and_mins[i] & 63);
      target.SetSubOffset(i, scales_and_mins[i + 4] & 63);
      target.SetSubScale(i + 4, (scales_and_mins[i + 8] & 15) | scales_and_mins[i] >> 6 << 4);
      target.SetSubOffset(i + 4, scales_and_mins[i + 8] >> 4 | scales_and_mins[i + 4] >> 6 << 4);
    }
    AddFields<4, 32>(low, target.codes);
  }
};

struct Q5K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt5, 32, Shift::kOffset);
  uint16_t d;
  uint16_t dmin;
  Bytes<12> scales_and_mins;
  Bytes<32> high;
  Bytes<128> low;

  void Write(const Target& target) const {
    Q4K{d, dmin, scales_and_mins, low}.Write(target);
    AddFields<1, 32, 4>(high, target.codes);
  }
};

struct Q6K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt6, 16);
  Bytes<128> low;
  Bytes<64> high;
  Bytes<16> scales;  // signed
  uint16_t d;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    std::memcpy(target.scales, scales.data(), scales.size());
    AddFields<4, 64>(low, target.codes);
    AddFields<2, 32, 4>(high, target.codes);
  }
};

struct Iq4Xs {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kIq4, 32);
  uint16_t d;
  Bytes<2> scales_high;
  Bytes<4> scales_low;
  Bytes<128> low;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    Bytes<8> scales;
    AddFields<4, 1>(scales_low, scales.data());
    AddFields<2, 1, 4>(scales_high, scales.data());
    for (int group = 0; group < 8; ++group) target.SetSubScale(group, scales[group] - 32);
    AddFields<4, 16>(low, target.codes);
  }
};

template <typename Block>
constexpr int kBlockWeights = Block::kFormat.span_factors() > 0 ? kSpanColumns : 32;

template <typename Block>
void ImportRow(const std::byte* blocks, std::span<uint8_t> codes, QuantMatrix& matrix,
               int64_t row) {
  constexpr QuantFormat kFormat = Block::kFormat;
  constexpr int64_t kGroups = kBlockWeights<Block> / kFormat.group_size;
  Target target = {codes.data(), matrix.mutable_scales<std::byte>(row).data(),
                   matrix.mutable_shifts<std::byte>(row).data(),
                   matrix.mutable_span_factors(row).data()};
  for (size_t i = 0; i < codes.size() / kBlockWeights<Block>; ++i) {
    Block block;
    std::memcpy(&block, blocks + i * sizeof(Block), sizeof(Block));
    block.Write(target);
    target.codes += kBlockWeights<Block>;
    target.scales += kGroups * kFormat.scale_bytes();
    target.shifts += kGroups * kFormat.shift_bytes();
    target.span_factors += kFormat.span_factors();
  }
  matrix.SetCodes(row, codes);
}

void CopyRow(const std::byte* values, std::span<uint8_t> /*codes*/, QuantMatrix& matrix,
             int64_t row) {
  std::memcpy(matrix.mutable_codes(row).data(), values, matrix.row_bytes());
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
    Describe<Q40, 18>(2, "Q4_0"),
    Describe<Q41, 20>(3, "Q4_1"),
    Describe<Q50, 22>(6, "Q5_0"),
    Describe<Q51, 24>(7, "Q5_1"),
    Describe<Q80, 34>(8, "Q8_0"),
    Describe<Q2K, 84>(10, "Q2_K"),
    Describe<Q3K, 110>(11, "Q3_K"),
    Describe<Q4K, 144>(12, "Q4_K"),
    Describe<Q5K, 176>(13, "Q5_K"),
    Describe<Q6K, 210>(14, "Q6_K"),
    Describe<Iq4Nl, 18>(20, "IQ4_NL"),
    Describe<Iq4Xs, 136>(23, "IQ4_XS"),
    Describe<Mxfp4, 17>(39, "MXFP4"),
};

constexpr std::pair<uint32_t, const char*> kOtherTypes[] = {
    {9, "Q8_1"},      {15, "Q8_K"},     {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
    {19, "IQ1_S"},    {21, "IQ3_S"},    {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
    {26, "I32"},      {27, "I64"},      {28, "F64"},     {29, "IQ1_M"},  {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}, {34, "TQ1_0"},   {35, "TQ2_0"},  {40, "NVFP4"},
    {41, "Q1_0"},     {42, "Q2_0"},     {43, "F8_E4M3"}};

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
