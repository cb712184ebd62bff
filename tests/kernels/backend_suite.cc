#include "tests/kernels/backend_suite.h"

#include <algorithm>
#include <cmath>

#include "kernels/quant/float_formats.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/problems.h"

namespace bitsift {
namespace {

// Rounding errors are independent, so an output is allowed this many of their deviations.
constexpr double kDeviations = 6;

// A bound on the deviation of a product's error, relative to that of the product.
double RelativeError(Arithmetic arithmetic, const LinearCase& spec) {
  // Each of the additions rounds, and so do the scales, the norm and the activation.
  double error = 0x1p-24 * (std::sqrt(spec.columns) + 4);
  for (const MatrixCase& matrix : spec.matrices) {
    const Codec codec = matrix.format.codec;
    if (arithmetic == Arithmetic::k16Bit) {
      error = std::max(error, codec == Codec::kBf16 ? 0x1p-9 : 0x1p-11);
    } else if ((codec == Codec::kInt4 || codec == Codec::kInt8) && spec.norm != NormKind::kNone) {
      // Only a norm makes the inputs inexact. The largest of 32 is then under three deviations,
      // and is 127 steps; rounding to a step has a deviation of 1 / sqrt(12) of it.
      error = std::max(error, 3.0 / 127 / std::sqrt(12.0));
    }
  }
  return error;
}

testing::AssertionResult AllNear(const std::vector<float>& actual,
                                 const std::vector<float>& expected,
                                 const std::function<double(size_t)>& tolerance) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual.at(i) - expected[i]) <= tolerance(i))) {
      return testing::AssertionFailure()
             << "element " << i << " of " << expected.size() << " is " << actual[i] << ", expected "
             << expected[i] << " within " << tolerance(i);
    }
  }
  return testing::AssertionSuccess();
}

template <typename Problem, typename Case>
auto Solve(Backend& backend, const Case& spec) {
  Problem problem(backend, spec);
  problem.Run();
  return problem.Output();
}

}  // namespace

void BackendTest::SetUp() {
  auto created = GetParam().create();
  if (!created.ok() && !GetParam().required) GTEST_SKIP() << created.status().message();
  ASSERT_OK_AND_ASSIGN(backend, std::move(created));
  reference = CreateReferenceBackend();
}

TEST_P(BackendTest, LinearMatchesTheReference) {
  constexpr double kSteepestActivation = 1.13;
  for (const LinearCase& spec : LinearCases()) {
    const double product_deviation = std::ldexp(1.4, spec.input_exponent);
    const double tolerance =
        kDeviations * product_deviation * RelativeError(GetParam().arithmetic, spec);
    LinearCase ungated = spec;
    ungated.gated = false;
    ungated.activation = Activation::kNone;
    const auto factors =
        spec.gated ? Solve<LinearProblem>(*reference, ungated) : std::vector<float>();
    const size_t width = spec.matrices[0].rows;

    EXPECT_TRUE(
        AllNear(Solve<LinearProblem>(*backend, spec), Solve<LinearProblem>(*reference, spec),
                [&](size_t i) {
                  if (!spec.gated) return tolerance * kSteepestActivation;
                  // The error of each factor is multiplied by the other.
                  const size_t gate = i / width * 2 * width + i % width;
                  return tolerance * (std::abs(factors[gate]) + tolerance +
                                      kSteepestActivation * std::abs(factors[gate + width]));
                }))
        << spec.name;
  }
}

TEST_P(BackendTest, AttentionMatchesTheReference) {
  for (const AttentionCase& spec : AttentionCases()) {
    // Scores have a deviation of 2 and values of at most 1, so the output's error has about twice
    // the deviation of one rounding. In float32 the sums round as well.
    const double rounding =
        spec.shape.kv_type == KvType::kF16 ? 0x1p-12 : 0x1p-24 * std::sqrt(spec.shape.head_size);
    EXPECT_TRUE(AllNear(Solve<AttentionProblem>(*backend, spec),
                        Solve<AttentionProblem>(*reference, spec),
                        [&](size_t) { return kDeviations * 2 * rounding; }))
        << spec.name;
  }
}

TEST_P(BackendTest, SampleMatchesTheReference) {
  for (const SampleCase& spec : SampleCases()) {
    const std::vector<SampleResult> actual = Solve<SampleProblem>(*backend, spec);
    const std::vector<SampleResult> expected = Solve<SampleProblem>(*reference, spec);
    for (int row = 0; row < spec.rows; ++row) {
      EXPECT_EQ(actual[row].token, expected[row].token) << spec.name << ", row " << row;
      // A few roundings of a number below 64.
      EXPECT_NEAR(actual[row].logprob, expected[row].logprob, 4 * 0x1p-18)
          << spec.name << ", row " << row;
    }
  }
}

TEST_P(BackendTest, ALogitThatIsNotFiniteFailsOnlyItsRow) {
  const SampleCase spec{"", 5, 700, {.top_k = 9, .top_p = 0.9F}};
  const std::vector<SampleResult> clean = Solve<SampleProblem>(*backend, spec);
  SampleProblem problem(*backend, spec);
  const std::vector<float> faults = {kNan, kInfinity, -kInfinity};
  for (int64_t i = 0; i < 3; ++i) {
    backend->Upload(problem.op().logits + (i + 2) * 700 - 1 - 300 * i, &faults[i], sizeof(float));
  }
  problem.Run();
  const std::vector<SampleResult> results = problem.Output();
  for (int row = 0; row < 5; ++row) {
    EXPECT_EQ(results[row].token, row == 0 || row == 4 ? clean[row].token : kNoToken) << row;
  }
}

TEST_P(BackendTest, GatherRowsDecodesTheChosenRows) {
  constexpr int64_t kColumns = 203;
  const std::vector<int32_t> indexes = {76, 0, 17, 76, 32, 15};
  for (const QuantFormat format : TestedFormats()) {
    // A back end may keep f32 weights in its operand type.
    const bool narrowed =
        format.codec == Codec::kF32 && GetParam().arithmetic == Arithmetic::k16Bit;
    for (const bool accumulate : {false, true}) {
      const auto gather = [&](Backend& device) {
        DeviceData data(device);
        const auto table = Require(device.Pack(QuantMatrix::Random(format, 77, kColumns, 0.4F, 1)));
        Require(device.Reserve({.tokens = 6, .columns = kColumns}));
        float* output =
            data.Put(accumulate ? RandomFloats(6 * kColumns, 2) : std::vector(6 * kColumns, kNan));
        device.GatherRows({table.get(), 6, data.Put(indexes), accumulate, output});
        return data.Get(output, 6 * kColumns);
      };
      EXPECT_TRUE(AllNear(gather(*backend), gather(*reference), [&](size_t) {
        return narrowed ? 0x1p-11 : 0x1p-22;
      })) << FormatName(format);
    }
  }
}

TEST_P(BackendTest, EveryCodeDecodesAsDefined) {
  for (const CodecInfo& codec : AllCodecs()) {
    if (!IsQuantized(codec.codec)) continue;
    QuantMatrix matrix({codec.codec, 256}, 1, 256);
    matrix.mutable_scales(0)[0] = FloatToF16(-0.5F);
    matrix.set_row_factor(0, 4);
    std::vector<float> expected(256);
    for (uint32_t i = 0; i < 256; ++i) {
      const uint32_t code = i % (1U << codec.bits);
      const uint32_t finite_code = std::isnan(codec.decode(code)) ? 0 : code;
      matrix.SetCode(0, i, finite_code);
      expected[i] = -2 * codec.decode(finite_code);
    }
    DeviceData data(*backend);
    const auto table = Require(backend->Pack(matrix));
    Require(backend->Reserve({.tokens = 1, .columns = 256}));
    float* output = data.Put(std::vector(256, kNan));
    backend->GatherRows({table.get(), 1, data.Put(std::vector{0}), false, output});
    EXPECT_EQ(data.Get(output, 256), expected) << codec.name;
  }
}

TEST_P(BackendTest, RecordTokensResolvesPendingOnes) {
  DeviceData data(*backend);
  Require(backend->Reserve({.tokens = 5, .sequences = 3, .context = 18}));
  int32_t* tokens = data.Put(std::vector{PendingToken(2), 7, 8, 9, PendingToken(0)});
  int32_t* history = data.Put(std::vector<int32_t>(64, -5));
  backend->RecordTokens({data.PutBatch({{3, 1}, {15, 3}, {0, 1}}, {{2}, {3, 0}, {1}}), tokens,
                         data.Put(std::vector<SampleResult>{{kNoToken}, {41}, {42}}), history});

  EXPECT_THAT(data.Get(tokens, 5), testing::ElementsAre(42, 7, 8, 9, 0));
  std::vector<int32_t> expected(64, -5);
  expected[35] = 42;
  expected[63] = 7;
  expected[0] = 8;
  expected[1] = 9;
  expected[16] = 0;
  EXPECT_EQ(data.Get(history, 64), expected);
}

TEST_P(BackendTest, TooLargeAnAllocationIsAnErrorAndNoMore) {
  EXPECT_EQ(backend->Allocate(int64_t{1} << 50).status().code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_OK(backend->Finish());
}

}  // namespace bitsift
