// More tests of every back end: the selective head, and inputs with outliers.

#include <algorithm>
#include <numeric>

#include "kernels/quant/float_formats.h"
#include "kernels/quant/quantize.h"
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

// A head whose first column is the same in every row, as the columns that meet outliers are in real
// models. An outlier there adds nothing to the differences of the logits but rounding error.
class HeadProblem {
 public:
  static constexpr int kRows = 3001;
  static constexpr int kColumns = 72;

  HeadProblem(Backend& backend, int64_t group_size) : backend_(backend), data_(backend) {
    std::vector<float> weights = RandomFloats(int64_t{kRows} * kColumns, 1);
    for (int64_t row = 0; row < kRows; ++row) weights[row * kColumns] = 0.3F;
    matrix_ = Require(backend.Pack(Rounded(weights, kColumns, {Codec::kInt4Plus4, group_size})));
    weights_ = {matrix_.get()};
  }

  struct Result {
    std::vector<float> whole;
    std::vector<float> coarse;
    std::vector<float> rescored;
    uint32_t rows_read;
  };

  // Each `masked_step`th row is allowed.
  Result Run(uint64_t seed, float outlier, int top_k, int masked_step = 1) {
    std::vector<float> input = RandomFloats(kColumns, seed);
    input[0] = outlier;
    LinearOp op{.tokens = 1,
                .input = data_.Put(input),
                .weights = weights_,
                .bias = data_.Put(RandomFloats(kRows, 2)),
                .output = data_.Put(std::vector(kRows, kNan)),
                .scale = 0.5F};
    const auto masked_product = [&](int coarse_tokens) {
      LinearOp product = op;
      product.coarse_tokens = coarse_tokens;
      ReserveAndRun(backend_, product);
      std::vector<float> logits = data_.Get(op.output, kRows);
      for (int row = 0; row < kRows; ++row) {
        if (row % masked_step != 0) logits[row] = -kInfinity;
      }
      return logits;
    };
    Result result{.whole = masked_product(0), .coarse = masked_product(1)};
    op.output = data_.Put(result.coarse);
    uint32_t* rows_read = data_.Put(std::vector{7U});
    ReserveAndRun(backend_,
                  RescoreOp{op, data_.Put(std::vector{SampleRequest{.settings = {.top_k = top_k}}}),
                            data_.Put(std::vector(kRescoreScratch, kNan)), rows_read});
    result.rescored = data_.Get(op.output, kRows);
    result.rows_read = data_.Get(rows_read, 1)[0] - 7;
    return result;
  }

 private:
  Backend& backend_;
  DeviceData data_;
  std::unique_ptr<Weights> matrix_;
  std::array<const Weights*, 1> weights_;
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
    HeadProblem head(*backend, group_size);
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

TEST_P(BackendTest, RescoringFindsAWinnerThatTheUpperPlaneRanksLow) {
  HeadProblem head(*backend, 32);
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

TEST_P(BackendTest, RescoringKeepsMasksAndFaults) {
  HeadProblem head(*backend, 32);
  // The second mask leaves fewer rows than are wanted.
  for (const int step : {3, 500})
    ExpectTheBestAreKept(head.Run(5, 1, kMaxRescoredTopK, step), kMaxRescoredTopK);
  EXPECT_THAT(head.Run(5, kNan, 1).rescored, testing::Contains(testing::IsNan()));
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
