// More tests of every back end: the operations that decode only a chosen part of their weights.

#include <algorithm>
#include <numeric>
#include <set>

#include "kernels/quant/float_formats.h"
#include "kernels/random.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

// What the slices become in a type whose codes are `Code`. A rejected one stays all ones.
template <typename Code>
void CheckDequantize(Backend& backend, const std::vector<QuantMatrix>& slices, Codec type) {
  const std::vector<int32_t> indexes = {4, 0, -1, 4, 5, 2, INT32_MAX, INT32_MIN};
  std::vector<Code> expected;
  std::vector<float> values(slices[0].columns());
  for (const int32_t index : indexes) {
    for (int64_t row = 0; row < slices[0].rows(); ++row) {
      const bool valid = index >= 0 && index < std::ssize(slices);
      if (valid) slices[index].DecodeRow(row, values);
      for (const float value : values) expected.push_back(valid ? InfoOf(type).encode(value) : -1);
    }
  }
  DeviceData data(backend);
  const auto stack = PackStack(backend, slices);
  Code* output = data.Put(std::vector<Code>(expected.size(), -1));
  int32_t* rejected = data.Put(std::vector{10});
  backend.Dequantize({stack.get(), 0, nullptr, type, nullptr, rejected});
  backend.Dequantize(
      {stack.get(), static_cast<int>(indexes.size()), data.Put(indexes), type, output, rejected});
  EXPECT_TRUE(data.Get(output, std::ssize(expected)) == expected)
      << FormatName(stack->format()) << " to " << InfoOf(type).name;
  EXPECT_EQ(data.Get(rejected, 1)[0], 14);
}

double Deviation(const std::vector<float>& after, const std::vector<float>& before) {
  double squares = 0;
  for (size_t i = 0; i < after.size(); ++i) squares += std::pow(after[i] - before[i], 2);
  return std::sqrt(squares / after.size());
}

struct Routed {
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

struct Router {
  RouteOp op;  // without its tokens and arrays
  bool bias = false;
  bool factors = false;
};

Routed RouteOn(Backend& backend, const std::vector<float>& logits, const Router& router) {
  RouteOp op = router.op;
  op.tokens = static_cast<int>(logits.size()) / (op.experts + op.extra_width);
  const int count = op.tokens * op.routes.choices;
  DeviceData data(backend);
  op.logits = data.Put(logits);
  op.routes.experts = data.Put(std::vector(count, -1));
  op.routes.weights = data.Put(std::vector(count, kNan));
  // A bias is about as large as a score, so that both have a say.
  const float most = op.scoring == Scoring::kSigmoid ? 0.3F : 4.0F / op.experts;
  if (router.bias) op.bias = data.Put(RandomFloats(op.experts, 2, -most, most));
  if (router.factors) op.factors = data.Put(RandomFloats(op.experts, 3, 0.5F, 1));
  backend.Run(op);
  return {data.Get(op.routes.experts, count), data.Get(op.routes.weights, count)};
}

void ExpectSameRoutes(Backend& backend, Backend& reference, const std::vector<float>& logits,
                      const Router& router) {
  const Routed actual = RouteOn(backend, logits, router);
  const Routed expected = RouteOn(reference, logits, router);
  EXPECT_EQ(actual.experts, expected.experts);
  // A few roundings of a number below 1.
  EXPECT_TRUE(AllNear(actual.weights, expected.weights, [](size_t) { return 0x1p-21; }));
}

// Both scorings, with and without a bias and renormalization, on each of these shapes.
std::vector<Router> Routers() {
  const std::array<RouteOp, 6> shapes = {
      RouteOp{.experts = 5, .routes = {4}, .extra_width = 1},
      {.experts = 512, .routes = {22}, .extra_width = 3},
      {.experts = 6, .routes = {2}, .groups = 3, .chosen_groups = 1},
      {.experts = 160, .routes = {6}, .groups = 8, .chosen_groups = 3},
      {.experts = 256, .routes = {8}, .groups = 8, .chosen_groups = 4},
      {.experts = kMaxExperts,
       .routes = {kMaxChosenExperts},
       .groups = kMaxExpertGroups,
       .chosen_groups = 2}};
  std::vector<Router> routers;
  for (RouteOp op : shapes) {
    for (int options = 0; options < 8; ++options) {
      op.scoring = (options & 1) != 0 ? Scoring::kSigmoid : Scoring::kSoftmax;
      op.renormalize = (options & 2) != 0;
      routers.push_back({op, (options & 4) != 0, options % 3 == 0});
    }
  }
  return routers;
}

std::vector<int32_t> ShortlistOn(Backend& backend, const std::vector<float>& logits, int rows,
                                 int count) {
  const int vocabulary = static_cast<int>(logits.size()) / rows;
  DeviceData data(backend);
  int32_t* ids = data.Put(std::vector(size_t{1} * rows * count, -1));
  ReserveAndRun(backend, ShortlistOp{rows, vocabulary, data.Put(logits), count, ids});
  return data.Get(ids, int64_t{rows} * count);
}

void ExpectDistinctAndBelow(const std::vector<int32_t>& ids, int limit) {
  EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), ids.size());
  EXPECT_THAT(ids, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(limit))));
}

}  // namespace

void CheckHugeStack(Backend& backend) {
  constexpr int64_t kSide = 1024;
  const std::vector<QuantMatrix> two = RandomSlices({Codec::kInt4, kWholeRow}, 2, kSide, kSide, 1);
  std::vector<const QuantMatrix*> slices(2050, &two[0]);
  slices[2049] = &two[1];
  const auto stack = Require(backend.Pack(slices));
  DeviceData data(backend);
  float* output = data.Put(std::vector(2 * kSide * kSide, kNan));
  backend.Dequantize({stack.get(), 2, data.Put(std::vector{2048, 2049}), Codec::kF32, output,
                      data.Put(std::vector{0})});
  std::vector<float> expected(2 * kSide * kSide);
  for (int64_t row = 0; row < 2 * kSide; ++row)
    two[row / kSide].DecodeRow(row % kSide, std::span(expected).subspan(row * kSide));
  EXPECT_TRUE(data.Get(output, std::ssize(expected)) == expected);
}

TEST_P(BackendTest, DequantizingByIndexEqualsAFullDecodeAndAGather) {
  for (const QuantFormat format : TestedFormats()) {
    // Such a back end keeps f32 weights in its operand type.
    if (format.codec == Codec::kF32 && GetParam().arithmetic == Arithmetic::k16Bit) continue;
    for (const int64_t columns : {77, 136}) {
      std::vector<QuantMatrix> slices = RandomSlices(format, 5, 19, columns, 1);
      for (int i = 0; i < 5 && columns == 77 && format.shift == Shift::kZeroPoint; ++i)
        slices[i].set_input_map(RandomInputMap(columns, i + 3));
      CheckDequantize<uint32_t>(*backend, slices, Codec::kF32);
      CheckDequantize<uint16_t>(*backend, slices, Codec::kF16);
      CheckDequantize<uint16_t>(*backend, slices, Codec::kBf16);
    }
  }
}

TEST_P(BackendTest, AStackOfUnlikeSlicesIsRefused) {
  const QuantMatrix a({Codec::kInt4, 32}, 2, 64);
  const QuantMatrix b({Codec::kInt4, 64}, 2, 64);
  EXPECT_THAT(backend->Pack(std::array{&a, &b}).status(),
              IsError(absl::StatusCode::kInvalidArgument, "another 2 x 64 of int4g64"));
  EXPECT_THAT(backend->Pack(std::span<const QuantMatrix* const>()).status(),
              IsError(absl::StatusCode::kInvalidArgument, "this has 0"));
}

TEST_P(BackendTest, AFormatOrInputMapThatMakesNoSenseIsRefused) {
  EXPECT_THAT(
      backend->Pack(QuantMatrix({Codec::kNf4, 32, ScaleType::kF16, Shift::kOffset}, 1, 3)).status(),
      IsError(absl::StatusCode::kInvalidArgument, "nf4g32_offset is no format"));
  for (const InputMap& map :
       {InputMap{{0, 2, 2}}, InputMap{{0, 1}}, InputMap{{1, 2, 3}}, InputMap{{}, {1, 1}}}) {
    QuantMatrix matrix({Codec::kInt4, 32}, 1, 3);
    matrix.set_input_map(map);
    EXPECT_THAT(backend->Pack(matrix).status(),
                IsError(absl::StatusCode::kInvalidArgument, "an input map"));
  }
}

TEST_P(BackendTest, ChosenRowsAreThoseOfTheWholeProduct) {
  constexpr int kRows = 331;
  std::vector<int32_t> rows = {330, 0, 15, 16, 31, 32, 200};
  for (int row = 0; row < kRows; row += 1 + row % 3) rows.push_back(row);
  const std::vector<int32_t> starts = {0, 1, 7, 7, static_cast<int32_t>(rows.size())};
  for (const QuantFormat format : TestedFormats()) {
    const LinearCase spec{.tokens = 4,
                          .columns = 200,
                          .matrices = {{format, kRows, format.shift == Shift::kZeroPoint ? 3U : 0}},
                          .norm = NormKind::kRms,
                          .bias = true,
                          .chosen_rows = true,
                          .scale = 0.75F,
                          .coarse_tokens = 2};
    const std::vector<float> whole = Solve<LinearProblem>(*reference, spec);
    const LinearProblem problem(*backend, spec);
    DeviceData data(*backend);
    ReserveAndRun(*backend, ChosenRowsOp{problem.op(), starts[4] - starts[3], data.Put(starts),
                                         data.Put(rows)});

    const double tolerance = kDeviations * 1.4 * RelativeError(GetParam().arithmetic, spec);
    std::vector<float> output = problem.Output();
    for (int token = 0; token < spec.tokens; ++token) {
      for (int i = starts[token]; i < starts[token + 1]; ++i) {
        const int place = token * kRows + rows[i];
        ASSERT_NEAR(std::exchange(output[place], -kInfinity), whole[place], tolerance)
            << FormatName(format);
      }
    }
    EXPECT_EQ(std::ranges::count(output, -kInfinity), std::ssize(output)) << FormatName(format);
  }
}

TEST_P(BackendTest, ShortlistMatchesTheReference) {
  for (const auto& [vocabulary, count] :
       {std::pair{1, 1}, {331, 331}, {331, 40}, {9001, kMaxShortlist}, {50257, 256}}) {
    std::vector<float> logits = RandomFloats(int64_t{3} * vocabulary, 1, -9, 4);
    for (int i = 0; i < vocabulary; ++i) {
      logits[i] = std::round(logits[i]);
      logits[vocabulary + i] = i % 2048 < 9 ? logits[vocabulary + i] - 5 : -kInfinity;
    }
    EXPECT_EQ(ShortlistOn(*backend, logits, 3, count), ShortlistOn(*reference, logits, 3, count))
        << vocabulary;
  }
  for (const float nan : {kNan, -kNan})
    ExpectDistinctAndBelow(ShortlistOn(*backend, std::vector(70, nan), 1, 9), 70);
}

TEST_P(BackendTest, RouteMatchesTheReference) {
  for (const auto& [experts, choices] : {std::pair{1, 1}, {8, 2}, {40, 32}, {kMaxExperts, 8}}) {
    std::vector<float> logits = RandomFloats(int64_t{11} * experts, 1, 95, 103);
    for (int i = 0; i < 2 * experts; ++i) logits[i] = std::round(logits[i]);
    SCOPED_TRACE(experts);
    for (const bool renormalize : {false, true}) {
      ExpectSameRoutes(*backend, *reference, logits,
                       {{.experts = experts, .renormalize = renormalize, .routes = {choices}}});
    }
  }
  const Routed routed = RouteOn(*backend, {1, kNan, kNan, -kInfinity, kNan},
                                {{.experts = 5, .renormalize = true, .routes = {4}}});
  ExpectDistinctAndBelow(routed.experts, 5);
  EXPECT_THAT(routed.weights, testing::Each(testing::IsNan()));
}

TEST_P(BackendTest, EveryKindOfRouterMatchesTheReference) {
  int number = 0;
  for (const Router& router : Routers()) {
    SCOPED_TRACE(number++);
    // Scores of different logits are then far enough apart that no rounding changes their order,
    // and there are ties among experts and among groups.
    const int width = router.op.experts + router.op.extra_width;
    std::vector<float> logits = RandomFloats(int64_t{3} * width, 1, -5, 3);
    for (float& logit : logits) logit = std::round(logit * 8) / 8;
    std::fill_n(logits.begin(), width, 0.5F);
    for (int i = router.op.experts; i < width; ++i) logits[width + i] = kNan;
    ExpectSameRoutes(*backend, *reference, logits, router);

    logits.resize(width);
    logits[router.op.experts - 2] = kNan;
    const Routed routed = RouteOn(*backend, logits, router);
    ExpectDistinctAndBelow(routed.experts, router.op.experts);
    EXPECT_THAT(routed.weights, testing::Contains(testing::IsNan()));
  }
}

TEST_P(BackendTest, ScoresTooSmallForAFloatStillRenormalize) {
  ExpectSameRoutes(
      *backend, *reference, {-201, -200, -203, -202},
      {{.experts = 4, .renormalize = true, .routes = {3}, .scoring = Scoring::kSigmoid}});
}

TEST_P(BackendTest, ExpertsMatchTheReference) {
  for (const ExpertsCase& spec : ExpertsCases()) {
    ExpertsProblem oracle(*reference, spec);
    std::vector<float> before = oracle.Output();
    if (!spec.accumulate) std::ranges::fill(before, 0);
    oracle.Run();
    const std::vector<float> expected = oracle.Output();
    // Three products add their errors, and the last has inputs with twice as long a tail.
    const LinearCase product{.columns = spec.width,
                             .matrices = {{spec.format}, {spec.up_format.value_or(spec.format)}},
                             .norm = NormKind::kRms};
    const double error = std::sqrt(1 + 1 + 4) * RelativeError(GetParam().arithmetic, product);
    const double tolerance = kDeviations * error * Deviation(expected, before);
    EXPECT_TRUE(AllNear(Solve<ExpertsProblem>(*backend, spec), expected, [&](size_t) {
      return tolerance;
    })) << spec.name;
  }
}

}  // namespace bitsift
