// More tests of every back end: the selective head, and inputs with outliers.

#include <algorithm>
#include <numeric>

#include "kernels/quant/dither.h"
#include "kernels/quant/float_formats.h"
#include "kernels/quant/quantize.h"
#include "tests/kernels/logits/logit_problems.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

QuantMatrix Rounded(const std::vector<float>& weights, int64_t columns, QuantFormat format) {
  ThreadPool pool(1);
  const auto* bytes = reinterpret_cast<const std::byte*>(weights.data());
  return Require(Quantize(
      QuantMatrix::View(Codec::kF32, std::ssize(weights) / columns, columns, bytes), format, pool));
}

// A head that is plain kInt4Plus4, or has a copy.
class HeadProblem {
 public:
  static constexpr int kRows = 3001;
  static constexpr int kColumns = 72;

  // The first column is the same in every row, as the columns that meet outliers are in real
  // models. An outlier there adds nothing to the differences of the logits but rounding error.
  static QuantMatrix Seeded(QuantFormat format) {
    std::vector<float> weights = RandomFloats(int64_t{kRows} * kColumns, 1);
    for (int64_t row = 0; row < kRows; ++row) weights[row * kColumns] = 0.3F;
    return Rounded(weights, kColumns, format);
  }

  HeadProblem(Backend& backend, QuantMatrix matrix)
      : backend_(backend), data_(backend), matrix_(Require(backend.Pack(matrix))) {
    if (matrix.format().codec == Codec::kInt4Plus4) return;
    ThreadPool pool(1);
    copy_ = Require(backend.Pack(DitheredCopy(std::move(matrix), pool)));
  }

  struct Result {
    std::vector<float> whole;
    std::vector<float> coarse;
    std::vector<float> rescored;
    uint32_t rows_read;
  };

  Result Run(uint64_t seed, float outlier, int top_k, int masked_step = 1) {
    std::vector<float> input = RandomFloats(kColumns, seed);
    input[0] = outlier;
    return Run(input, top_k, masked_step);
  }

  // Each `masked_step`th row is allowed.
  Result Run(const std::vector<float>& input, int top_k, int masked_step = 1) {
    const LinearOp op{.tokens = 1,
                      .input = data_.Put(input),
                      .weights = {matrix_.get()},
                      .bias = data_.Put(RandomFloats(kRows, 2)),
                      .output = data_.Put(std::vector(kRows, kNan)),
                      .scale = 0.5F};
    RescoreOp rescore{op, data_.Put(std::vector{SampleRequest{.settings = {.top_k = top_k}}}),
                      data_.Put(std::vector(kRescoreScratch, kNan)), data_.Put(std::vector{7U}),
                      copy_.get()};
    const auto masked_product = [&](const LinearOp& product) {
      ReserveAndRun(backend_, product);
      std::vector<float> logits = data_.Get(op.output, kRows);
      for (int row = 0; row < kRows; ++row) {
        if (row % masked_step != 0) logits[row] = -kInfinity;
      }
      return logits;
    };
    Result result{.whole = masked_product(op), .coarse = masked_product(rescore.Scan())};
    rescore.linear.output = data_.Put(result.coarse);
    ReserveAndRun(backend_, rescore);
    result.rescored = data_.Get(rescore.linear.output, kRows);
    result.rows_read = data_.Get(rescore.rows_read, 1)[0] - 7;
    return result;
  }

 private:
  Backend& backend_;
  DeviceData data_;
  std::unique_ptr<Weights> matrix_;
  std::unique_ptr<Weights> copy_;
};

float KthBest(std::vector<float> logits, int k) {
  std::ranges::nth_element(logits, logits.begin() + k - 1, std::greater());
  return logits[k - 1];
}

void ExpectTheBestAreKept(const HeadProblem::Result& result, int top_k) {
  const float least = KthBest(result.whole, top_k);
  for (int row = 0; row < HeadProblem::kRows; ++row) {
    const float whole = result.whole[row];
    if (whole < least && result.rescored[row] == -kInfinity) continue;
    // A GPU may round each scaled weight to f16 in the whole product.
    ASSERT_THAT(result.rescored[row], testing::FloatNear(whole, 0.02F)) << "row " << row;
  }
}

}  // namespace

TEST_P(BackendTest, RescoringKeepsTheBestRowsAndReadsFewOthers) {
  for (const int64_t group_size : {int64_t{16}, int64_t{32}, kWholeRow}) {
    HeadProblem head(*backend, HeadProblem::Seeded({Codec::kInt4Plus4, group_size}));
    for (const int top_k : {1, kMaxRescoredTopK}) {
      const HeadProblem::Result result = head.Run(top_k, 1, top_k);
      ExpectTheBestAreKept(result, top_k);
      const int64_t kept = HeadProblem::kRows - std::ranges::count(result.rescored, -kInfinity);
      EXPECT_GE(result.rows_read, kept);
      if (top_k == 1) {
        EXPECT_LT(result.rows_read, HeadProblem::kRows / 4);
      }
    }
  }
}

TEST_P(BackendTest, RescoringAfterTheScanOfACopyKeepsTheBestRowsOfAnyHead) {
  constexpr QuantFormat kQ6K{Codec::kInt6, 16, ScaleType::kTwoLevel};
  constexpr QuantFormat kGptq{Codec::kInt8, 32, ScaleType::kF16, Shift::kZeroPoint};
  for (const QuantFormat format :
       {QuantFormat{Codec::kF16}, {Codec::kBf16}, {Codec::kFp8, kWholeRow}, kQ6K, kGptq}) {
    SCOPED_TRACE(FormatName(format));
    QuantMatrix matrix =
        QuantMatrix::Random(format, HeadProblem::kRows, HeadProblem::kColumns, 0.6F, 1);
    if (format == kGptq) matrix.set_input_map(RandomInputMap(HeadProblem::kColumns, 3));
    HeadProblem head(*backend, std::move(matrix));
    const HeadProblem::Result greedy = head.Run(1, 1, 1);
    ExpectTheBestAreKept(greedy, 1);
    EXPECT_LT(greedy.rows_read, HeadProblem::kRows / 4);
    const HeadProblem::Result top_k = head.Run(2, 1, kMaxRescoredTopK);
    ExpectTheBestAreKept(top_k, kMaxRescoredTopK);
    if (GetParam().arithmetic != Arithmetic::kInt8OrF32) continue;
    for (int row = 0; row < HeadProblem::kRows; ++row)
      ASSERT_THAT(top_k.rescored[row], testing::AnyOf(top_k.whole[row], -kInfinity));
  }
}

// The input follows the dither, and a run of rows has scales of one sign. So the scan is too low
// for half the rows, and too high for the others, by several times the bound.
TEST_P(BackendTest, RescoringAddsBackTheDither) {
  constexpr int kColumns = 256;
  std::vector<float> weights = RandomFloats(int64_t{HeadProblem::kRows} * kColumns, 1, -0.2F, 0.2F);
  for (size_t i = 0; i < weights.size(); i += kDitheredFormat.group_size)
    weights[i] = i / kColumns / 64 % 2 == 0 ? 1 : -1;
  std::vector<float> input(kColumns);
  for (int i = 0; i < kColumns; ++i)
    input[i] = i % kDitheredFormat.group_size == 0 ? 0 : 4 * DitherOf(i);
  HeadProblem head(*backend, Rounded(weights, kColumns, {Codec::kF16}));
  ExpectTheBestAreKept(head.Run(input, kMaxRescoredTopK), kMaxRescoredTopK);
}

TEST_P(BackendTest, RescoringFindsAWinnerThatTheScanRanksLow) {
  for (const QuantFormat format : {QuantFormat{Codec::kInt4Plus4, 32}, {Codec::kF16}}) {
    HeadProblem head(*backend, HeadProblem::Seeded(format));
    int64_t worst_rank = 0;
    for (uint64_t seed = 0; seed < 4; ++seed) {
      const HeadProblem::Result result = head.Run(seed, 150, 1);
      ExpectTheBestAreKept(result, 1);
      const float coarse =
          result.coarse[std::ranges::max_element(result.whole) - result.whole.begin()];
      worst_rank = std::max<int64_t>(
          worst_rank, std::ranges::count_if(result.coarse, [&](float x) { return x > coarse; }));
    }
    EXPECT_GT(worst_rank, 256) << "a list of a fixed length would have passed";
  }
}

TEST_P(BackendTest, RescoringKeepsMasksAndFaults) {
  for (const QuantFormat format : {QuantFormat{Codec::kInt4Plus4, 32}, {Codec::kF16}}) {
    HeadProblem head(*backend, HeadProblem::Seeded(format));
    // The second mask leaves fewer rows than are wanted.
    for (const int step : {3, 500})
      ExpectTheBestAreKept(head.Run(5, 1, kMaxRescoredTopK, step), kMaxRescoredTopK);
    EXPECT_THAT(head.Run(5, kNan, 1).rescored, testing::Contains(testing::IsNan()));
  }
}

// A GPU spreads such a row over a block's warps, some of which take two turns.
TEST_P(BackendTest, RescoringKeepsEachTokensBestRowsOfAWideHead) {
  constexpr int kRows = 90;
  constexpr int kTokens = 3;
  constexpr int kTopK = 4;
  for (const QuantFormat format : {QuantFormat{Codec::kInt4Plus4, 16}, {Codec::kInt8, 32}}) {
    const RescoreProblem problem(*backend, {"", format, kRows, 4300, kTopK, kTokens});
    ReserveAndRun(*backend, problem.op().linear);
    const std::vector<float> whole = problem.Output();
    backend->Run(problem.op().Scan());
    backend->Run(problem.op());
    const std::vector<float> rescored = problem.Output();
    for (int first = 0; first < kTokens * kRows; first += kRows) {
      const float least = KthBest({whole.begin() + first, whole.begin() + first + kRows}, kTopK);
      for (int i = first; i < first + kRows; ++i) {
        if (whole[i] < least && rescored[i] == -kInfinity) continue;
        ASSERT_NEAR(rescored[i], whole[i], 0.02F) << FormatName(format) << ", output " << i;
      }
    }
  }
}

// The outliers meet weights of zero, so the outputs are those of the other inputs alone.
TEST_P(BackendTest, OutliersLeaveTheOtherInputsTheirPrecision) {
  constexpr int kRows = 40;
  constexpr int kColumns = 1100;
  constexpr int kTokens = 7;
  std::vector<float> weights = RandomFloats(int64_t{kRows} * kColumns, 1);
  std::vector<float> inputs = RandomFloats(int64_t{kTokens} * kColumns, 2);
  for (int column = 5; column < kColumns; column += 91) {
    for (int row = 0; row < kRows; ++row) weights[row * kColumns + column] = 0;
    // Each token has others, and one that is larger than the rest together.
    for (int token = column % 2; token < kTokens; token += 2)
      inputs[token * kColumns + column] = column < 100 ? -600 : 60;
  }
  for (const char* name : {"int8", "int4", "int4g16", "int6", "int4+4"}) {
    const QuantMatrix matrix = Rounded(weights, kColumns, *ParseFormat(name));
    const auto multiply = [&](Backend& device, int tokens) {
      DeviceData data(device);
      const auto packed = Require(device.Pack(matrix));
      float* output = data.Put(std::vector(size_t{kRows} * tokens, kNan));
      ReserveAndRun(device, LinearOp{.tokens = tokens,
                                     .input = data.Put(inputs),
                                     .weights = std::array<const Weights*, 1>{packed.get()},
                                     .output = output});
      return data.Get(output, int64_t{kRows} * tokens);
    };
    // Steps of 600 / 127 / 254 at most, times weights with a deviation of 1 / sqrt(3). Rounded
    // once, the outliers' blocks would give ten times this error.
    const double deviation = std::sqrt(kColumns / 3.0) * (600.0 / 127 / 254) / std::sqrt(12.0);
    const std::vector<float> together = multiply(*backend, kTokens);
    EXPECT_TRUE(AllNear(together, multiply(*reference, kTokens), [&](size_t) {
      return kDeviations * deviation;
    })) << name;
    if (GetParam().arithmetic != Arithmetic::kInt8OrF32) continue;
    EXPECT_EQ(multiply(*backend, 1), std::vector(together.begin(), together.begin() + kRows))
        << name;
  }
}

}  // namespace bitsift
