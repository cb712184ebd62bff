// The formats' definitions, and conversion to them.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kernels/quant/float_formats.h"
#include "kernels/quant/quantize.h"
#include "kernels/random.h"
#include "tests/kernels/device_data.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

QuantMatrix ViewOf(const std::vector<float>& weights, int64_t rows) {
  return QuantMatrix::View(Codec::kF32, rows, std::ssize(weights) / rows,
                           std::as_bytes(std::span(weights)).data());
}

std::vector<float> Decoded(const QuantMatrix& matrix) {
  std::vector<float> weights(matrix.rows() * matrix.columns());
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    matrix.DecodeRow(row, std::span(weights).subspan(row * matrix.columns(), matrix.columns()));
  }
  return weights;
}

absl::StatusOr<QuantMatrix> Quantized(const std::vector<float>& weights, int64_t rows,
                                      const char* format, int threads = 2) {
  ThreadPool pool(threads);
  return Quantize(ViewOf(weights, rows), ParseFormat(format).value(), pool);
}

// Roughly normal.
std::vector<float> BellShaped(int64_t count, float size = 1) {
  std::vector<float> weights(count);
  for (int seed = 0; seed < 6; ++seed) {
    std::ranges::transform(weights, RandomFloats(count, seed, -size, size), weights.begin(),
                           std::plus());
  }
  return weights;
}

double RelativeError(const std::vector<float>& weights, const std::vector<float>& rounded) {
  double error = 0;
  double total = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    error += std::pow(double{weights[i]} - rounded[i], 2);
    total += std::pow(double{weights[i]}, 2);
  }
  return std::sqrt(error / total);
}

TEST(Codecs, HaveTheStandardValues) {
  EXPECT_EQ(F16ToFloat(0x0001), 0x1p-24F);
  EXPECT_EQ(F16ToFloat(0xFBFF), -65504);
  EXPECT_EQ(FloatToF16(65520), 0x7C00);
  EXPECT_EQ(Bf16ToFloat(0xC049), -3.140625F);
  EXPECT_EQ(E4m3ToFloat(0x01), 0x1p-9F);
  EXPECT_EQ(E4m3ToFloat(0x7E), 448);
  EXPECT_EQ(FloatToE4m3(-1e9F), 0xFE);
  EXPECT_EQ(InfoOf(Codec::kInt4).decode(0), -8);
  EXPECT_EQ(InfoOf(Codec::kInt8).decode(255), 127);
}

TEST(Codecs, EveryCodeHasTheValueThatOutsideLibrariesGiveIt) {
  const Json tables = ReadJsonObject(FixturePath("codecs.json")).value();
  EXPECT_EQ(tables.size(), 5);
  for (const auto& [name, values] : tables.items()) {
    const CodecInfo& codec = InfoOf(ParseFormat(name).value().codec);
    ASSERT_EQ(values.size(), 1U << codec.bits) << name;
    for (uint32_t code = 0; code < values.size(); ++code) {
      const float expected = std::stof(values[code].get<std::string>());
      const float value = codec.decode(code);
      EXPECT_TRUE(std::isnan(expected)
                      ? std::isnan(value)
                      : std::bit_cast<uint32_t>(value) == std::bit_cast<uint32_t>(expected))
          << name << " code " << code << " is " << value;
    }
  }
}

TEST(Codecs, Fp12IsE4m7WithNoSpecialValues) {
  for (uint32_t code = 0; code < 4096; ++code) {
    const int exponent = code >> 7 & 15;
    const float mantissa = (code & 127) / 128.0F;
    const float magnitude = exponent == 0 ? mantissa / 64 : std::ldexp(1 + mantissa, exponent - 7);
    ASSERT_EQ(InfoOf(Codec::kFp12).decode(code), code < 2048 ? magnitude : -magnitude);
  }
}

TEST(Codecs, IntegersAreTheirCodeLessAZero) {
  for (const CodecInfo& codec : AllCodecs()) {
    if (!codec.name.starts_with("int")) continue;
    const int zero = codec.codec == Codec::kInt4Plus4 ? 136 : 1 << (codec.bits - 1);
    for (int code = 0; code < 1 << codec.bits; ++code)
      ASSERT_EQ(codec.decode(code), code - zero) << codec.name;
  }
}

TEST(Codecs, AnUpperPlaneStandsForTheMiddleOfItsInterval) {
  const auto full = InfoOf(Codec::kInt4Plus4).decode;
  for (uint32_t code = 0; code < 256; ++code)
    ASSERT_EQ(CoarseValue(code), (full(code & 0xF0) + full(code | 0x0F)) / 2);
}

TEST(Codecs, EncodeToTheNearestCodeAndTiesToTheEvenOne) {
  for (const CodecInfo& codec : AllCodecs()) {
    // The codes of bnbfp4 are in no order.
    if (codec.bits == 32 || codec.codec == Codec::kBnbFp4) continue;
    for (uint32_t code = 0; code + 1 < 1U << codec.bits; ++code) {
      const float low = codec.decode(code);
      const float high = codec.decode(code + 1);
      if (!std::isfinite(low) || !std::isfinite(high) || (high == 0 && std::signbit(high)))
        continue;
      const float middle = low + (high - low) / 2;
      ASSERT_EQ(codec.encode(low), code) << codec.name;
      ASSERT_EQ(codec.encode(std::nextafter(middle, low)), code) << codec.name;
      ASSERT_EQ(codec.encode(std::nextafter(middle, high)), code + 1) << codec.name;
      // A table has no even codes.
      if (codec.codec == Codec::kNf4 || codec.name.starts_with("iq")) continue;
      ASSERT_EQ(codec.encode(middle), code + code % 2) << codec.name;
    }
  }
}

TEST(Codecs, AnUnorderedTableEncodesToTheNearestValue) {
  const CodecInfo& codec = InfoOf(Codec::kBnbFp4);
  for (int i = -1200; i <= 1200; ++i) {
    const auto distance = [&](float value) { return std::abs(value - (i + 0.3F) / 1000); };
    ASSERT_EQ(codec.decode(codec.encode((i + 0.3F) / 1000)),
              std::ranges::min(kBnbFp4Values, {}, distance));
  }
}

TEST(Formats, ParseAndPrint) {
  EXPECT_EQ(FormatName(ParseFormat("int4").value()), "int4g32");
  EXPECT_EQ(FormatName(ParseFormat("fp8g64").value()), "fp8g64");
  EXPECT_EQ(FormatName(ParseFormat("bf16").value()), "bf16");
  EXPECT_EQ(FormatName(ParseFormat("int4+4g16").value()), "int4+4g16");
  EXPECT_EQ(FormatName(ParseFormat("fp8e5m2row").value()), "fp8e5m2row");
  EXPECT_THAT(ParseFormat("q4"), IsError(StatusCode::kInvalidArgument, "int4"));
  EXPECT_THAT(ParseFormat("f16g32"), IsError(StatusCode::kInvalidArgument, "no groups"));
  for (const char* text :
       {"int4g", "int4g0", "int4g-32", "int4g24", "int4r32", "int4g99999999999999999999"}) {
    EXPECT_THAT(ParseFormat(text), IsError(StatusCode::kInvalidArgument, "multiple of 16")) << text;
  }
}

TEST(QuantMatrix, AWeightIsItsCodeTimesItsScaleAndFactor) {
  QuantMatrix matrix({Codec::kInt4, 32}, 2, 33);
  matrix.mutable_codes(1)[0] = std::byte{0xF1};
  matrix.SetCode(1, 32, 11);
  std::ranges::copy(std::array{FloatToF16(0.5F), FloatToF16(-1)}, matrix.mutable_scales(1).begin());
  matrix.set_row_factor(1, 10);
  const std::vector<float> row = Decoded(matrix.Rows(1, 1));
  EXPECT_THAT((std::array{row[0], row[1], row[2], row[32]}), ElementsAre(-35, 35, -40, -30));
  EXPECT_EQ(matrix.bytes(), 2 * (17 + 4 + 4));
}

TEST(QuantMatrix, AZeroPointReplacesTheCodecsZero) {
  QuantMatrix matrix({Codec::kInt8, 16, ScaleType::kF32, Shift::kZeroPoint}, 1, 17);
  matrix.SetCode(0, 0, 255);
  matrix.SetCode(0, 16, 3);
  std::ranges::copy(std::array{0.1F, -2.0F}, matrix.mutable_scales<float>(0).begin());
  matrix.mutable_shifts<uint8_t>(0)[1] = 200;
  const std::vector<float> row = Decoded(matrix);
  EXPECT_THAT((std::array{row[0], row[1], row[16]}), ElementsAre(255 * 0.1F, 0, 394));
}

TEST(QuantMatrix, TwoLevelsShareFactorsWithinASpan) {
  QuantMatrix matrix({Codec::kInt4, 128, ScaleType::kTwoLevel, Shift::kOffset}, 2, 257);
  matrix.SetCodes(1, std::vector<uint8_t>(257, 3));
  std::ranges::copy(std::array{1, -2, 5}, matrix.mutable_scales<int8_t>(1).begin());
  std::ranges::copy(std::array{0, 7, 1}, matrix.mutable_shifts<int8_t>(1).begin());
  std::ranges::transform(std::array{0.5F, -1.0F, 10.0F, 100.0F},
                         matrix.mutable_span_factors(1).begin(), FloatToF16);
  const std::vector<float> row = Decoded(matrix.Rows(std::array<int64_t, 1>{1}));
  EXPECT_THAT((std::array{row[127], row[128], row[256]}), ElementsAre(1.5, -10, 250));
  EXPECT_EQ(matrix.bytes(), 2 * (129 + 3 + 3 + 8 + 4));
}

TEST(QuantMatrix, AnInputMapMovesAndScalesColumns) {
  QuantMatrix matrix({Codec::kInt4, 16}, 1, 3);
  matrix.SetCodes(0, std::array<uint8_t, 3>{9, 10, 11});
  matrix.mutable_scales(0)[0] = FloatToF16(1);
  matrix.set_input_map({{2, 0, 1}, {10, 100, 1000}});
  EXPECT_THAT(Decoded(matrix.Rows(0, 1)), ElementsAre(200, 3000, 10));
}

TEST(QuantMatrix, SetsARowOfCodesAndNoOther) {
  for (const CodecInfo& codec : AllCodecs()) {
    if (codec.bits > 8) continue;
    for (const int columns : {1, 8, 15, 64, 77}) {
      QuantMatrix matrix({codec.codec, 32}, 2, columns);
      std::vector<uint8_t> codes(columns);
      for (int i = 0; i < columns; ++i) codes[i] = RandomBits(1, i) % (1 << codec.bits);
      matrix.SetCodes(1, codes);
      matrix.SetCodes(0, codes);
      for (int i = 0; i < 2 * columns; ++i)
        ASSERT_EQ(matrix.Code(i / columns, i % columns), codes[i % columns]) << codec.name;
    }
  }
}

TEST(QuantMatrix, Transposes) {
  const std::vector<float> weights = {1, 2, 3, 4, 5, 6};
  EXPECT_THAT(Decoded(ViewOf(weights, 2).Transposed()), ElementsAre(1, 4, 2, 5, 3, 6));
  EXPECT_THAT(Decoded(Quantized(weights, 3, "f16")->Transposed()), ElementsAre(1, 3, 5, 2, 4, 6));
}

// Without a search, a group's largest weight lands on the end of the grid.
TEST(Quantize, LosesLessThanScalingToTheLargestWeight) {
  const std::vector<float> weights = BellShaped(size_t{16} * 256);
  for (const char* name : {"int2", "int3", "int4", "int4g128", "int5", "int6", "int8", "fp4", "nf4",
                           "iq2", "iq4", "bnbfp4", "fp6", "fp8", "fp8e5m2", "fp12"}) {
    const QuantFormat format = ParseFormat(name).value();
    const CodecInfo& codec = InfoOf(format.codec);
    std::vector<float> plain = weights;
    for (size_t first = 0; first < plain.size(); first += format.group_size) {
      const std::span<float> group = std::span(plain).subspan(first, format.group_size);
      const float extreme = std::ranges::max(group, {}, [](float w) { return std::abs(w); });
      const float scale = extreme / codec.decode(codec.encode(-1e9F));
      for (float& weight : group) weight = scale * codec.decode(codec.encode(weight / scale));
    }
    EXPECT_LT(RelativeError(weights, Decoded(Quantized(weights, 16, name).value())),
              0.98 * RelativeError(weights, plain))
        << name;
  }
}

TEST(Quantize, WorksAtAnyShapeAndMagnitude) {
  const std::pair<const char*, double> bounds[] = {
      {"int8", 0.007},  {"int4", 0.1},     {"int4row", 0.12}, {"int4g16", 0.1}, {"fp12", 0.002},
      {"int3g48", 0.2}, {"int4+4", 0.007}, {"fp8", 0.03},     {"bf16", 0.002}};
  for (const auto& [name, bound] : bounds) {
    for (const int64_t columns : {1, 31, 33, 161}) {
      for (const float size : {1e-30F, 1.0F, 1e30F}) {
        const std::vector<float> weights = BellShaped(200 * columns, size);
        EXPECT_LT(RelativeError(weights, Decoded(Quantized(weights, 200, name).value())), bound)
            << name << " " << columns << " " << size;
      }
    }
  }
}

TEST(Quantize, GivesEachWeightItsNearestCode) {
  const std::vector<float> weights = BellShaped(size_t{8} * 256);
  for (const CodecInfo& codec : AllCodecs()) {
    if (!IsQuantized(codec.codec)) continue;
    const QuantMatrix matrix = Quantized(weights, 8, std::string(codec.name).c_str()).value();
    for (int i = 0; i < std::ssize(weights); ++i) {
      const auto [row, column] = std::div(i, 256);
      const float scale = F16ToFloat(matrix.scales(row)[column / codec.default_group_size]) *
                          matrix.row_factor(row);
      ASSERT_EQ(codec.decode(matrix.Code(row, column)),
                codec.decode(codec.encode(weights[i] / scale)))
          << codec.name;
    }
  }
}

TEST(Quantize, TheUpperPlaneLosesAboutWhatInt4Does) {
  const std::vector<float> weights = BellShaped(4096);
  std::vector<float> coarse(weights.size());
  Quantized(weights, 1, "int4+4")->DecodeRow(0, coarse, Precision::kCoarse);
  EXPECT_LT(RelativeError(weights, coarse),
            1.1 * RelativeError(weights, Decoded(Quantized(weights, 1, "int4").value())));
}

// Unbiased errors average out as the square root of their number; a bias would stay.
TEST(Quantize, StochasticRoundingIsUnbiasedAndFollowsItsSeed) {
  constexpr int kSeeds = 64;
  const std::vector<float> weights = BellShaped(size_t{4} * 130);
  ThreadPool pool(2);
  for (const CodecInfo& codec : AllCodecs()) {
    if (!IsQuantized(codec.codec)) continue;
    const auto rounded = [&](uint64_t seed) {
      return Decoded(
          QuantizeStochastically(ViewOf(weights, 4), {codec.codec, 32}, seed, pool).value());
    };
    std::vector<float> mean(weights.size());
    for (int seed = 0; seed < kSeeds; ++seed) {
      std::ranges::transform(mean, rounded(seed), mean.begin(),
                             [](float sum, float weight) { return sum + weight / kSeeds; });
    }
    EXPECT_LT(RelativeError(weights, mean),
              1.5 * RelativeError(weights, rounded(0)) / std::sqrt(kSeeds))
        << codec.name;
    EXPECT_EQ(rounded(1), rounded(1));
  }
}

TEST(Quantize, KeepsZerosAndSurvivesExtremes) {
  std::vector<float> weights(size_t{3} * 64);
  weights[64] = std::numeric_limits<float>::denorm_min();
  weights[128] = -1e38F;
  weights[191] = 1e-38F;
  for (const char* name :
       {"int8", "int4", "int2", "nf4", "fp4", "fp6g32", "fp8g32", "fp8e5m2g32", "fp12g32"}) {
    std::vector<float> rounded = Decoded(Quantized(weights, 3, name).value());
    EXPECT_FLOAT_EQ(std::exchange(rounded[128], 0), weights[128]) << name;
    EXPECT_THAT(rounded, testing::Each(0)) << name;
  }
}

TEST(Quantize, DoesNotDependOnTheThreads) {
  const std::vector<float> weights = BellShaped(size_t{500} * 100);
  EXPECT_EQ(Decoded(Quantized(weights, 500, "int4", 1).value()),
            Decoded(Quantized(weights, 500, "int4", 3).value()));
}

TEST(Quantize, RefusesWeightsThatAreOrBecomeInfinite) {
  EXPECT_THAT(Quantized({1, 2, kNan}, 1, "int4").status(),
              IsError(StatusCode::kInvalidArgument, "NaN or infinite"));
  EXPECT_THAT(Quantized({1, -kInfinity}, 2, "fp8").status(),
              IsError(StatusCode::kInvalidArgument, "NaN or infinite"));
  EXPECT_THAT(Quantized({1e5F}, 1, "f16").status(),
              IsError(StatusCode::kInvalidArgument, "too large for f16"));
}

}  // namespace
}  // namespace bitsift
