#include "tests/kernels/backend_suite.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "kernels/quant/float_formats.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {

void BackendTest::SetUp() {
  auto created = GetParam().create();
  if (!created.ok() && !GetParam().required) GTEST_SKIP() << created.status().message();
  ASSERT_OK_AND_ASSIGN(backend, std::move(created));
  reference = CreateReferenceBackend();
}

void CheckLinearCases(Backend& backend, Arithmetic arithmetic, int least_tokens) {
  const std::unique_ptr<Backend> reference = CreateReferenceBackend();
  constexpr double kSteepestActivation = 1.13;
  for (const LinearCase& spec : LinearCases()) {
    if (spec.tokens < least_tokens) continue;
    const double product_deviation = std::ldexp(1.4, spec.input_exponent);
    const double tolerance = kDeviations * product_deviation * RelativeError(arithmetic, spec);
    LinearCase ungated = spec;
    ungated.gated = false;
    ungated.activation = Activation::kNone;
    const bool squares = spec.activation == Activation::kReluSquared;
    const auto factors =
        spec.gated || squares ? Solve<LinearProblem>(*reference, ungated) : std::vector<float>();
    const size_t width = spec.matrices[0].rows;
    const auto tolerance_of = [&](size_t i) {
      if (squares) return tolerance * (2 * std::abs(factors[i]) + tolerance);
      if (!spec.gated) return tolerance * kSteepestActivation;
      // The error of each factor is multiplied by the other.
      const size_t gate = i / width * 2 * width + i % width;
      const double up =
          std::abs(factors[gate + width]) + (spec.activation == Activation::kClampedSwiglu ? 1 : 0);
      return tolerance * (std::abs(factors[gate]) + tolerance + kSteepestActivation * up);
    };
    EXPECT_TRUE(AllNear(Solve<LinearProblem>(backend, spec), Solve<LinearProblem>(*reference, spec),
                        tolerance_of))
        << spec.name;
  }
}

TEST_P(BackendTest, LinearMatchesTheReference) {
  CheckLinearCases(*backend, GetParam().arithmetic);
}

TEST_P(BackendTest, AttentionMatchesTheReference) {
  for (const AttentionCase& spec : AttentionCases()) {
    // Scores have a deviation of 2 and values of at most 1, so the output's error has about twice
    // the deviation of one rounding. In float32 the sums round as well.
    // The reference rounds to 8 bits as the others do, so that costs nothing more.
    const double rounding =
        spec.shape.kv_type != KvType::kF32 ? 0x1p-12 : 0x1p-24 * std::sqrt(spec.shape.head_size);
    EXPECT_TRUE(AllNear(Solve<AttentionProblem>(*backend, spec),
                        Solve<AttentionProblem>(*reference, spec),
                        [&](size_t) { return kDeviations * 2 * rounding; }))
        << spec.name;
  }
}

TEST_P(BackendTest, AddNormedMatchesTheReference) {
  for (const ElementwiseCase& spec : ElementwiseCases()) {
    // The sum of squares rounds at each addition, and a few more roundings follow.
    const double tolerance = 4 * 0x1p-24 * (std::sqrt(spec.width) + 4);
    EXPECT_TRUE(AllNear(Solve<AddNormedProblem>(*backend, spec),
                        Solve<AddNormedProblem>(*reference, spec),
                        [&](size_t) { return tolerance; }))
        << spec.name;
  }
}

std::vector<float> CapAt30(Backend& backend, const std::vector<float>& values) {
  DeviceData data(backend);
  const SoftCapOp op{std::ssize(values), data.Put(values), 30};
  backend.Run(op);
  return data.Get(op.values, op.count);
}

TEST_P(BackendTest, KeptRowsMoveToTheStart) {
  constexpr int kWidth = 301;
  const std::vector<int32_t> indexes = {0, 2, 3, 4, 6, 7, 8, 9, 10, 11, 19};
  const std::vector<float> values = RandomFloats(int64_t{20} * kWidth, 1);
  std::vector<float> expected = values;
  for (size_t i = 0; i < indexes.size(); ++i)
    std::copy_n(&values[size_t{kWidth} * indexes[i]], kWidth, &expected[kWidth * i]);
  DeviceData data(*backend);
  const KeepRowsOp op{static_cast<int>(indexes.size()), kWidth, data.Put(indexes),
                      data.Put(values)};
  backend->Run(op);
  EXPECT_EQ(data.Get(op.values, std::ssize(values)), expected);
}

TEST_P(BackendTest, CopiedRowsAreGatheredScatteredOrSkipped) {
  constexpr int64_t kWidth = 301;
  constexpr int64_t kStride = 2 * kWidth + 1;
  const std::vector<float> from = RandomFloats(5 * kWidth, 1);
  const std::vector<float> before = RandomFloats(4 * kStride, 2);
  const std::vector<int32_t> from_rows = {4, 0, 4};
  const std::vector<int32_t> to_rows = {3, kNoRow, 1};
  for (const bool gathers : {false, true}) {
    for (const bool scatters : {false, true}) {
      std::vector<float> expected = before;
      for (int i = 0; i < 3; ++i) {
        const int to = scatters ? to_rows[i] : i;
        if (to == kNoRow) continue;
        std::copy_n(&from[kWidth * (gathers ? from_rows[i] : i)], kWidth, &expected[kStride * to]);
      }
      DeviceData data(*backend);
      const CopyRowsOp op = {.count = 3,
                             .width = kWidth,
                             .from = data.Put(from),
                             .from_rows = gathers ? data.Put(from_rows) : nullptr,
                             .to = data.Put(before),
                             .to_rows = scatters ? data.Put(to_rows) : nullptr,
                             .to_stride = kStride};
      backend->Run(op);
      EXPECT_EQ(data.Get(op.to, std::ssize(before)), expected);
    }
  }
}

TEST_P(BackendTest, SoftCapMatchesTheReference) {
  for (const ElementwiseCase& spec : ElementwiseCases()) {
    std::vector<float> values = RandomFloats(spec.tokens * spec.width, 1, -7, 7);
    for (float& value : values) value *= value * value;
    const std::vector<float> expected = CapAt30(*reference, values);
    EXPECT_TRUE(AllNear(CapAt30(*backend, values), expected, [&](size_t i) {
      return 8 * 0x1p-24 * std::abs(expected[i]);
    })) << spec.name;
  }
}

TEST_P(BackendTest, SoftCapKeepsMasksAndFaults) {
  EXPECT_THAT(CapAt30(*backend, {-kInfinity, kInfinity, kNan, 0, 3e38F, -3e38F}),
              testing::ElementsAre(-kInfinity, kInfinity, testing::IsNan(), 0, 30, -30));
}

// The two GELUs differ by up to 5e-4, which the rounding of a product's inputs would hide.
TEST_P(BackendTest, ActivationsFollowTheirDefinitions) {
  constexpr int kRows = 999;
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu}) {
    const std::vector<float> bias = RandomFloats(kRows, 1, -12, 12);
    const auto activate = [&](Backend& device) {
      DeviceData data(device);
      const auto matrix = Require(device.Pack(QuantMatrix::Random({Codec::kBf16}, kRows, 1, 1, 1)));
      const std::array<const Weights*, 1> weights = {matrix.get()};
      float* output = data.Put(std::vector(kRows, kNan));
      ReserveAndRun(device, LinearOp{.tokens = 1,
                                     .input = data.Put(std::vector{0.0F}),
                                     .weights = weights,
                                     .bias = data.Put(bias),
                                     .activation = activation,
                                     .output = output});
      return data.Get(output, kRows);
    };
    EXPECT_TRUE(AllNear(activate(*backend), activate(*reference), [&](size_t i) {
      return 8 * 0x1p-24 * std::abs(bias[i]);
    })) << static_cast<int>(activation);
  }
}

// A comparison with a limit must not turn a fault into a number.
TEST_P(BackendTest, ANanPassesThroughTheClampsOfActivations) {
  DeviceData data(*backend);
  const auto pack = [&](Codec codec) {
    return Require(backend->Pack(QuantMatrix::Random({codec}, 3, 1, 1, 1)));
  };
  const auto gate = pack(Codec::kBf16);
  const auto other = pack(Codec::kF16);
  for (const Activation activation : {Activation::kReluSquared, Activation::kClampedSwiglu}) {
    for (const Weights* up : {gate.get(), other.get()}) {
      float* output = data.Put(std::vector(3, 1.0F));
      ReserveAndRun(*backend, LinearOp{.tokens = 1,
                                       .input = data.Put(std::vector{0.0F}),
                                       .weights = {gate.get(), up},
                                       .bias = data.Put(std::vector<float>{kNan, 1, 0, 1, kNan, 1}),
                                       .activation = activation,
                                       .gated = true,
                                       .output = output});
      EXPECT_THAT(data.Get(output, 3), testing::ElementsAre(testing::IsNan(), testing::IsNan(), 0));
    }
  }
}

// Kernels keep partial sums in few bits, and random data never fills them.
TEST_P(BackendTest, TheLargestProductsDoNotOverflow) {
  constexpr int kColumns = 64;
  for (const CodecInfo& codec : AllCodecs()) {
    if (!cpu::MultipliesInIntegers(codec.codec)) continue;
    const auto [lowest, highest] =
        std::ranges::minmax(std::views::iota(0U, 1U << codec.bits), {}, codec.decode);
    for (const uint32_t code : {lowest, highest}) {
      QuantMatrix matrix({codec.codec, kColumns}, 1, kColumns);
      matrix.mutable_scales(0)[0] = FloatToF16(1);
      matrix.set_row_factor(0, 1);
      for (int column = 0; column < kColumns; ++column) matrix.SetCode(0, column, code);
      const auto weights = Require(backend->Pack(matrix));
      for (const int tokens : {1, 5}) {
        DeviceData data(*backend);
        float* output = data.Put(std::vector(tokens, kNan));
        ReserveAndRun(
            *backend,
            LinearOp{.tokens = tokens,
                     .input = data.Put(std::vector(size_t{1} * tokens * kColumns, 127.0F)),
                     .weights = {weights.get()},
                     .output = output});
        EXPECT_THAT(data.Get(output, tokens),
                    testing::Each(testing::FloatEq(127 * kColumns * codec.decode(code))))
            << codec.name << ", code " << code;
      }
    }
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

TEST_P(BackendTest, AnOffsetGivesTheDrawOfALaterPosition) {
  const auto draw = [&](int history, int16_t offset) {
    SampleProblem problem(
        *backend, {.rows = 8, .vocabulary = 700, .shape = LogitShape::kFlat, .history = history});
    const SampleOp& op = problem.op();
    std::vector<SampleRequest> requests = DeviceData(*backend).Get(op.requests, op.rows);
    for (SampleRequest& request : requests) request.draw_offset = offset;
    DeviceData data(*backend);
    SampleOp shifted = op;
    shifted.requests = data.Put(requests);
    backend->Run(shifted);
    std::vector<int32_t> tokens;
    for (const SampleResult& result : problem.Output()) tokens.push_back(result.token);
    return tokens;
  };
  EXPECT_EQ(draw(20, 1), draw(21, 0));
  EXPECT_NE(draw(20, 1), draw(20, 0));
}

TEST_P(BackendTest, UnusableLogitsFailOnlyTheirRow) {
  const SampleCase spec{"", 5, 700, {.top_k = 9, .top_p = 0.9F}};
  const std::vector<SampleResult> clean = Solve<SampleProblem>(*backend, spec);
  SampleProblem problem(*backend, spec);
  const std::vector<float> faults = {kNan, kInfinity};
  const std::vector<float> nothing_allowed(700, -kInfinity);
  backend->Upload(problem.op().logits + 1399, &faults[0], sizeof(float));
  backend->Upload(problem.op().logits + 1799, &faults[1], sizeof(float));
  backend->Upload(problem.op().logits + 2100, nothing_allowed.data(), 700 * sizeof(float));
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
        QuantMatrix matrix = QuantMatrix::Random(format, 77, kColumns, 0.4F, 1);
        if (format.shift == Shift::kZeroPoint) matrix.set_input_map(RandomInputMap(kColumns, 3));
        const auto table = Require(device.Pack(matrix));
        float* output =
            data.Put(accumulate ? RandomFloats(6 * kColumns, 2) : std::vector(6 * kColumns, kNan));
        ReserveAndRun(
            device, GatherRowsOp{table.get(), 6, data.Put(indexes), accumulate, output, 0.75F, 2});
        return data.Get(output, 6 * kColumns);
      };
      EXPECT_TRUE(AllNear(gather(*backend), gather(*reference), [&](size_t) {
        return narrowed ? 0x1p-11 : 0x1p-22;
      })) << FormatName(format);
    }
  }
}

// A product with a token that is 1 in one column alone shows what its own decoder makes of a code.
TEST_P(BackendTest, EveryCodeDecodesAsDefined) {
  constexpr int kColumns = 64;
  for (const CodecInfo& codec : AllCodecs()) {
    if (!IsQuantized(codec.codec)) continue;
    const int rows = std::max(4, (1 << codec.bits) / kColumns);
    QuantMatrix matrix({codec.codec, kColumns}, rows, kColumns);
    std::vector<float> expected(size_t{kColumns} * rows);
    for (int i = 0; i < rows * kColumns; ++i) {
      const uint32_t code = i % (1U << codec.bits);
      const uint32_t finite_code = std::isfinite(codec.decode(code)) ? code : 0;
      matrix.mutable_scales(i / kColumns)[0] = FloatToF16(-1);
      matrix.set_row_factor(i / kColumns, 2);
      matrix.SetCode(i / kColumns, i % kColumns, finite_code);
      expected[i] = -2 * codec.decode(finite_code);
    }
    DeviceData data(*backend);
    const auto table = Require(backend->Pack(matrix));
    std::vector<int32_t> all_rows(rows);
    std::iota(all_rows.begin(), all_rows.end(), 0);
    float* output = data.Put(std::vector(expected.size(), kNan));
    ReserveAndRun(*backend, GatherRowsOp{table.get(), rows, data.Put(all_rows), false, output});
    EXPECT_EQ(data.Get(output, std::ssize(expected)), expected) << codec.name;

    std::vector<float> identity(size_t{kColumns} * kColumns);
    for (int i = 0; i < kColumns; ++i) identity[i * kColumns + i] = 1;
    const std::array<const Weights*, 1> weights = {table.get()};
    ReserveAndRun(
        *backend,
        LinearOp{
            .tokens = kColumns, .input = data.Put(identity), .weights = weights, .output = output});
    const std::vector<float> products = data.Get(output, std::ssize(expected));
    std::vector<float> decoded(expected.size());
    for (size_t i = 0; i < decoded.size(); ++i)
      decoded[i] = products[i % kColumns * rows + i / kColumns];
    // Only two tables have values that are not exact in f16.
    const bool rounds = (codec.codec == Codec::kNf4 || codec.codec == Codec::kBnbFp4) &&
                        GetParam().arithmetic == Arithmetic::k16Bit;
    EXPECT_TRUE(AllNear(decoded, expected, [&](size_t i) {
      return std::abs(expected[i]) * (rounds ? 0x1p-11 : 0x1p-22);
    })) << codec.name;
  }
}

TEST_P(BackendTest, RecordTokensResolvesPendingOnes) {
  DeviceData data(*backend);
  int32_t* tokens = data.Put(std::vector{PendingToken(2), 7, 8, 9, PendingToken(0)});
  int32_t* history = data.Put(std::vector<int32_t>(64, -5));
  backend->Run(RecordTokensOp{data.PutBatch({{3, 1}, {15, 3}, {0, 1}}, {{2}, {3, 0}, {1}}), tokens,
                              data.Put(std::vector<SampleResult>{{kNoToken}, {41}, {42}}),
                              history});

  EXPECT_THAT(data.Get(tokens, 5), testing::ElementsAre(42, 7, 8, 9, 0));
  std::vector<int32_t> expected(64, -5);
  expected[35] = 42;
  expected[63] = 7;
  expected[0] = 8;
  expected[1] = 9;
  expected[16] = 0;
  EXPECT_EQ(data.Get(history, 64), expected);
}

// Reserve is given shapes in f32 and no memory. What then runs is smaller, or differs in all that
// is free.
TEST_P(BackendTest, ScratchFromShapesServesEverySmallerOperation) {
  const Weights matrix({}, 200, 300, 1);
  const Weights expert_in({}, 50, 110, 6);
  const Weights expert_out({}, 110, 50, 6);
  const std::array<Op, 3> largest = {
      LinearOp{.tokens = 20, .weights = {&matrix}},
      ExpertsOp{.tokens = 9, .routes = {3}, .weights = {&expert_in, &expert_in, &expert_out}},
      AttentionOp{.batch = {.tokens = 50, .sequences = 2, .longest_context = 50},
                  .shape = {4, 2, 32}}};
  const int64_t foreseen = backend->ScratchBytes(largest);
  EXPECT_EQ(backend->ScratchBytes({}), 0);
  const int64_t bytes = Require(backend->Reserve(largest));
  EXPECT_EQ(bytes, foreseen);
  EXPECT_GT(bytes, 0);

  // Each problem reserves for itself, so the scratch memory would grow if it were too small.
  constexpr QuantFormat kPlanes{Codec::kInt4Plus4, 32};
  Solve<LinearProblem>(*backend,
                       LinearCase{.tokens = 20,
                                  .columns = 300,
                                  .matrices = {{kPlanes, 100, 1}, {{Codec::kFp8, 128}, 100, 2}},
                                  .gated = true,
                                  .coarse_tokens = 3,
                                  .input_bits = 16});
  Solve<LinearProblem>(*backend, LinearCase{"", 1, 33, {{{Codec::kBf16}, 7}}});
  Solve<ExpertsProblem>(*backend, ExpertsCase{"", kPlanes, 9, 5, 2, 104, 49, 4});
  Solve<AttentionProblem>(*backend,
                          AttentionCase{"", {4, 1, 24, KvType::kInt8}, {{49, 1}, {0, 9}}});
  EXPECT_EQ(Require(backend->Reserve({})), bytes);
}

TEST_P(BackendTest, AFailedReserveLeavesTheScratchAsItWas) {
  const LinearCase spec{"", 3, 70, {{{Codec::kInt4, 32}, 20}}};
  const std::vector<float> expected = Solve<LinearProblem>(*backend, spec);
  LinearProblem problem(*backend, spec);
  const int64_t bytes = backend->ScratchBytes({});
  const Weights huge({}, 1, 1 << 20, 1);
  EXPECT_EQ(backend->Reserve(std::array<Op, 1>{LinearOp{.tokens = 1 << 28, .weights = {&huge}}})
                .status()
                .code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(backend->ScratchBytes({}), bytes);
  problem.Run();
  EXPECT_EQ(problem.Output(), expected);
}

// The list stays at one address, and each change is one that a stale graph would miss.
TEST_P(BackendTest, AReplayFollowsItsOperations) {
  DeviceData data(*backend);
  const auto pack = [&](float weight) {
    const auto* codes = reinterpret_cast<const std::byte*>(&weight);
    return Require(backend->Pack(QuantMatrix::View(Codec::kF32, 1, 1, codes)));
  };
  std::unique_ptr<Weights> first = pack(2);
  const std::unique_ptr<Weights> second = pack(3);
  float* output = data.Put(std::vector{kNan});
  std::array<Op, 1> ops = {LinearOp{.tokens = 1,
                                    .input = data.Put(std::vector{1.0F}),
                                    .weights = {first.get()},
                                    .output = output}};
  auto& linear = std::get<LinearOp>(ops[0]);
  const auto replay = [&] {
    backend->Replay(ops);
    return data.Get(output, 1)[0];
  };
  Require(backend->Reserve(ops));
  EXPECT_EQ(replay(), 2);
  linear.scale = 5;
  EXPECT_EQ(replay(), 10);
  linear.weights = {second.get()};
  EXPECT_EQ(replay(), 15);

  // The new matrix is likely to take the address of the freed one.
  first.reset();
  first = pack(7);
  linear.weights = {first.get()};
  EXPECT_EQ(replay(), 35);

  // Another model's larger operation moves the scratch memory.
  const Weights larger({}, 64, 4096, 1);
  Require(backend->Reserve(std::array<Op, 1>{LinearOp{.tokens = 70, .weights = {&larger}}}));
  backend->Upload(output, &kNan, sizeof(kNan));
  EXPECT_EQ(replay(), 35);
}

TEST_P(BackendTest, TooLargeAnAllocationIsAnErrorAndNoMore) {
  EXPECT_EQ(backend->Allocate(int64_t{1} << 50).status().code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_OK(backend->Finish());
}

}  // namespace bitsift
