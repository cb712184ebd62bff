#include "kernels/quant/dither.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/ops/selective.h"
#include "kernels/quant/quantize.h"
#include "tests/kernels/device_data.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

constexpr int64_t kLongRow = 8200;

QuantMatrix OneRow(const std::vector<float>& weights) {
  return QuantMatrix::View(Codec::kF32, 1, std::ssize(weights),
                           std::as_bytes(std::span(weights)).data());
}

float StepOf(const QuantMatrix& copy, int64_t column) {
  return copy.Params(0, column / kDitheredFormat.group_size).scale * copy.row_factor(0);
}

// The copy's error at each weight, in steps.
std::vector<double> DitherErrors(const std::vector<float>& weights) {
  ThreadPool pool(1);
  const QuantMatrix copy = DitheredCopy(OneRow(weights), pool);
  std::vector<double> errors;
  for (int64_t i = 0; i < copy.columns(); ++i) {
    const double value = InfoOf(Codec::kInt4).decode(copy.Code(0, i));
    errors.push_back(weights[i] / double{StepOf(copy, i)} - value - DitherOf(i));
  }
  return errors;
}

// Each group has one large weight, and the rest are all 0.45 steps.
std::vector<float> SmallBesideLarge() {
  std::vector<float> weights(kLongRow, 0.45F);
  for (int64_t i = 0; i < kLongRow; i += kDitheredFormat.group_size) weights[i] = -8;
  return weights;
}

TEST(DitheredCopy, HasUniformErrorsWhateverTheWeights) {
  std::vector<float> two_values = RandomFloats(kLongRow, 2);
  for (float& weight : two_values) weight = std::copysign(3.0F, weight);
  // Some of these scales are subnormal in f16, and some are below its range.
  std::vector<float> fading = RandomFloats(kLongRow, 3);
  for (int64_t i = 0; i < kLongRow; ++i) fading[i] *= std::exp2(-i / 256.0F);
  for (const std::vector<float>& weights : {RandomFloats(kLongRow, 1), two_values, fading,
                                            std::vector(kLongRow, 1e-20F), SmallBesideLarge()}) {
    std::vector<double> errors = DitherErrors(weights);
    std::ranges::sort(errors);
    EXPECT_GE(errors.front(), -0.50001);
    EXPECT_LE(errors.back(), 0.50001);
    // Kolmogorov's test, at a level of 1e-5.
    for (int64_t i = 0; i < kLongRow; ++i)
      ASSERT_NEAR(errors[i] + 0.5, static_cast<double>(i) / kLongRow, 2.5 / std::sqrt(kLongRow));
  }
}

// The inputs are all ones, and so are the steps, nearly.
TEST(DitheredCopy, KeepsItsBoundWhereRoundingToNearestWouldNot) {
  const std::vector<float> weights = SmallBesideLarge();
  const double bound = kCopyErrorBound * std::sqrt(kLongRow);
  const std::vector<double> errors = DitherErrors(weights);
  EXPECT_LT(std::abs(std::reduce(errors.begin(), errors.end())), bound);

  ThreadPool pool(1);
  std::vector<float> nearest(kLongRow);
  Require(Quantize(OneRow(weights), kDitheredFormat, pool)).DecodeRow(0, nearest);
  EXPECT_GT(std::abs(std::reduce(weights.begin(), weights.end()) -
                     std::reduce(nearest.begin(), nearest.end())),
            10 * bound);
}

TEST(DitheredCopy, OfZerosIsZeros) {
  ThreadPool pool(1);
  const std::vector<float> zeros(45);
  std::vector<float> decoded(45, 1);
  DitheredCopy(OneRow(zeros), pool).DecodeRow(0, decoded);
  EXPECT_EQ(decoded, zeros);
}

}  // namespace
}  // namespace bitsift
