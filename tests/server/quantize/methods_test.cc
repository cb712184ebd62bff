#include <random>

#include "kernels/devices.h"
#include "kernels/quant/quantize.h"
#include "server/model/families/families.h"
#include "server/quantize/methods/fitting.h"
#include "server/quantize/methods/rescaling.h"
#include "server/quantize/methods/rotation.h"
#include "server/quantize/methods/rounding.h"
#include "server/quantize/plan/budget.h"
#include "tests/server/model/fixtures.h"

namespace bitsift::quantizer {
namespace {

using testing::ElementsAre;

Matrix Gaussian(int64_t rows, int64_t columns, int seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Matrix values(rows, columns);
  for (float& value : std::span(values.data(), values.size())) value = normal(random);
  return values;
}

double Distance(const Matrix& a, const Matrix& b) { return (a - b).norm() / b.norm(); }

class MethodTest : public testing::Test {
 protected:
  Moments MomentsOf(const Matrix& inputs, const Matrix& misses = {}, const Row& weights = {}) {
    MomentSum sum(*bench_, inputs.cols(), misses.cols());
    sum.Add(inputs, misses, weights);
    return std::move(sum).Finish().value();
  }

  Matrix Outputs(const Matrix& inputs, const Matrix& weights) {
    return MatMul(inputs, weights.transpose(), pool_);
  }

  ThreadPool pool_{2};
  model::ModelSpec spec_ = model::ReadModelSpec(model::ModelFixture("llama")).value();
  std::unique_ptr<Workbench> bench_ =
      Workbench::Create(OpenDevice("cpu", 2).value().backend, spec_, 64, pool_).value();
  OutputError error_;
  BasisChange basis_;
};

TEST_F(MethodTest, MomentsAreTheWeightedMeansAcrossBandsAndChunks) {
  const Matrix inputs = Gaussian(1100, 203, 1);
  const Matrix misses = Gaussian(1100, 37, 2);
  const Row weights = Gaussian(1, 1100, 3).cwiseAbs();
  const Moments moments = MomentsOf(inputs, misses, weights);
  const Row shares = weights.cwiseAbs2() / weights.squaredNorm();
  const auto mean_product = [&](const Matrix& left) {
    return MatMul(ScaleColumns(left.transpose(), shares), inputs, pool_);
  };
  EXPECT_EQ(moments.tokens, 1100);
  EXPECT_LT(Distance(moments.hessian, mean_product(inputs)), 1e-5);
  EXPECT_LT(Distance(moments.cross, mean_product(misses)), 1e-5);
  EXPECT_LT(Distance(moments.mean, MatMul(shares, inputs, pool_)), 1e-5);
  EXPECT_LT(Distance(moments.miss_mean, MatMul(shares, misses, pool_)), 1e-5);
}

TEST_F(MethodTest, FeedbackBeatsPlainRoundingInEveryCodec) {
  const Matrix inputs = Outputs(Gaussian(500, 20, 1), Gaussian(88, 20, 2));
  Matrix hessian = MomentsOf(inputs).hessian;
  hessian.diagonal().array() += 0.2F;
  const Matrix weights = Gaussian(37, 88, 3);
  const auto loss = [&](const absl::StatusOr<QuantMatrix>& rounded) {
    return OutputEnergy(Decode(rounded.value()) - weights, hessian, pool_);
  };
  for (const CodecInfo& codec : AllCodecs()) {
    if (!IsQuantized(codec.codec)) continue;
    const QuantFormat format{codec.codec, 32};
    EXPECT_LT(loss(RoundWithFeedback(weights, hessian, format, pool_)),
              0.5 * loss(Quantize(ViewOf(weights), format, pool_)))
        << codec.name;
  }
}

TEST_F(MethodTest, RowsOfZerosStayZeroAndANaNIsRefused) {
  Matrix weights = Matrix::Zero(3, 40);
  const Matrix hessian = Matrix::Identity(40, 40);
  EXPECT_EQ(Decode(RoundWithFeedback(weights, hessian, {Codec::kIq4, 32}, pool_).value()), weights);
  weights(1, 7) = std::nanf("");
  EXPECT_THAT(RoundWithFeedback(weights, hessian, {Codec::kIq4, 32}, pool_),
              IsError(kInvalid, "NaN"));
}

TEST_F(MethodTest, DistillationUndoesAnAffineDistortionOfTheInputs) {
  const Matrix clean = Gaussian(4000, 24, 1);
  Matrix distorted = clean + 0.05F * Outputs(clean, Gaussian(24, 24, 2));
  distorted.array() += 0.3F;
  const Matrix weights = Gaussian(9, 24, 3);
  QuantMatrix matrix = CopyOf(weights);
  std::vector<float> bias(9);
  ASSERT_OK(Fit({{{&matrix, {}, &error_, &basis_}}, bias, MomentsOf(distorted, clean - distorted)},
                {.stages = {.distill = true}}, pool_));
  Matrix outputs = Outputs(distorted, Decode(matrix));
  outputs.rowwise() += AsRow(bias);
  EXPECT_GT(Distance(Outputs(distorted, weights), Outputs(clean, weights)), 0.2);
  EXPECT_LT(Distance(outputs, Outputs(clean, weights)), 0.01);
}

TEST_F(MethodTest, DistillationLearnsLittleOfAFewTokensNoise) {
  const Matrix weights = Gaussian(9, 200, 1);
  const Matrix noise = Gaussian(400, 9, 2);
  QuantMatrix matrix = CopyOf(weights);
  ASSERT_OK(Fit({.targets = {{&matrix, {}, &error_, &basis_}},
                 .moments = MomentsOf(Gaussian(400, 200, 3), noise),
                 .misses_outputs = true},
                {.stages = {.distill = true}}, pool_));
  // With two tokens for each input, plain least squares passes on noise of the same size.
  const Matrix passed_on = Outputs(Gaussian(400, 200, 4), Decode(matrix) - weights);
  EXPECT_LT(passed_on.norm(), 0.5 * noise.norm());
}

TEST_F(MethodTest, PruningTakesOneOfTwoTwinsAndKeepsTheOutputs) {
  Matrix inputs = Gaussian(4000, 6, 1);
  inputs.col(4) = inputs.col(1);
  inputs.col(2).setZero();
  const Matrix weights = Gaussian(9, 6, 2);
  QuantMatrix matrix = CopyOf(weights);
  ASSERT_OK_AND_ASSIGN(const InputChange change,
                       Fit({.targets = {{&matrix, {}, &error_, &basis_}},
                            .moments = MomentsOf(inputs, Matrix::Zero(4000, 9)),
                            .misses_outputs = true,
                            .kept_inputs = 4},
                           {.stages = {.distill = true}}, pool_));
  EXPECT_THAT(change.kept, testing::AnyOf(ElementsAre(0, 1, 3, 5), ElementsAre(0, 3, 4, 5)));
  EXPECT_LT(
      Distance(Outputs(ColumnsOf(inputs, change.kept), Decode(matrix)), Outputs(inputs, weights)),
      0.02);
}

TEST_F(MethodTest, RescalingShrinksAnOutlierAndItsError) {
  Matrix inputs = Gaussian(1000, 64, 1);
  inputs.col(5) *= 50;
  inputs.col(9) *= 50;
  const Matrix weights = Gaussian(64, 64, 2);
  const auto distance = [&](Stages stages) {
    QuantMatrix matrix = CopyOf(weights);
    const Row divisors = Fit({.targets = {{&matrix, {{Codec::kInt3, 64}}, &error_, &basis_}},
                              .moments = MomentsOf(inputs),
                              .channels = Ascending(64)},
                             {.stages = stages}, pool_)
                             ->divisors;
    if (!stages.rescales())
      return Distance(Outputs(inputs, Decode(matrix)), Outputs(inputs, weights));
    EXPECT_GT(divisors[5], 1.3 * divisors[6]);
    return Distance(Outputs(ScaleColumns(inputs, divisors.cwiseInverse()), Decode(matrix)),
                    Outputs(inputs, weights));
  };
  EXPECT_LT(distance({.awq = true}), 0.8 * distance({}));
  EXPECT_LT(distance({.smooth = true}), distance({}));
}

TEST_F(MethodTest, ARotationOfAnySizeIsOrthogonalAndKeepsTheOnes) {
  for (const int size : {1, 2, 7, 48, 200}) {
    const Matrix rotation = RandomRotation(size, 5);
    EXPECT_LT(Distance(Outputs(rotation, rotation), Matrix::Identity(size, size)), 1e-5) << size;
    EXPECT_LT(Distance(rotation.colwise().sum(), Matrix::Ones(1, size)), 1e-5) << size;
  }
  EXPECT_LT(RandomRotation(200, 5).cwiseAbs().maxCoeff(), 0.25);
}

TEST(BudgetTest, BytesGoWhereTheySaveMost) {
  const std::vector<std::vector<Offer>> lists = {
      {{10, 8}, {20, 2}, {30, 0.5}}, {{20, 0.5}, {10, 1}}, {{10, 5}, {20, 4.9}, {30, 0}}};
  EXPECT_THAT(SpendBudget(lists, 39), ElementsAre(0, 1, 0));
  EXPECT_THAT(SpendBudget(lists, 40), ElementsAre(1, 1, 0));
  EXPECT_THAT(SpendBudget(lists, 60), ElementsAre(1, 1, 2));
  EXPECT_THAT(SpendBudget(lists, 999), ElementsAre(2, 0, 2));
}

}  // namespace
}  // namespace bitsift::quantizer
