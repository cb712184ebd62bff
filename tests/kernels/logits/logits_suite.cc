// More tests of every back end: what a request may do to its logits, or ask of them.

#include <cmath>

#include "kernels/quant/float_formats.h"
#include "kernels/random.h"
#include "tests/kernels/logits/logit_problems.h"
#include "tests/kernels/problems.h"

namespace bitsift {
namespace {

constexpr int kLogitRows = 3;

std::vector<float> RandomLogits(int vocabulary) {
  std::vector<float> logits(size_t{kLogitRows} * vocabulary);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = 20 * RandomUnit(vocabulary, i) - 10;
  return logits;
}

}  // namespace

TEST_P(BackendTest, AMaskLeavesOnlyItsTokens) {
  for (const int vocabulary : {1, 64, 331}) {
    const int words = MaskWords(vocabulary);
    std::vector<uint32_t> masks(size_t{2} * words);
    for (size_t i = 0; i < masks.size(); ++i) masks[i] = RandomBits(3, i);
    const std::vector<int32_t> row_masks = {1, kNoMask, 0};
    std::vector<float> expected = RandomLogits(vocabulary);
    DeviceData data(*backend);
    float* logits = data.Put(expected);
    backend->Run(MaskOp{kLogitRows, vocabulary, logits, data.Put(row_masks), data.Put(masks)});
    for (const int row : {0, 2}) {
      for (int token = 0; token < vocabulary; ++token) {
        const uint32_t word = masks[row_masks[row] * words + token / 32];
        if ((word >> token % 32 & 1) == 0) expected[row * vocabulary + token] = -kInfinity;
      }
    }
    EXPECT_EQ(data.Get(logits, std::ssize(expected)), expected);
  }
}

TEST_P(BackendTest, BiasesGoToTheirOwnRows) {
  constexpr int kVocabulary = 1031;
  const std::vector<int32_t> starts = {5, 6, 6, 1030};
  std::vector<LogitBias> biases(starts.back());
  for (int i = 0; i < starts.back(); ++i) biases[i] = {7 * i % kVocabulary, 0.125F * i - 60};
  std::vector<float> expected = RandomLogits(kVocabulary);
  DeviceData data(*backend);
  float* logits = data.Put(expected);
  backend->Run(BiasOp{kLogitRows, kVocabulary, logits, data.Put(starts), data.Put(biases)});
  for (int i = starts[0]; i < starts.back(); ++i) {
    expected[(i == starts[0] ? 0 : 2 * kVocabulary) + biases[i].token] += biases[i].bias;
  }
  EXPECT_EQ(data.Get(logits, std::ssize(expected)), expected);
}

TEST_P(BackendTest, AnOffsetMovesItsWholeRow) {
  constexpr int kVocabulary = 1031;
  const std::vector<float> offsets = {2.5F, 0, -70};
  std::vector<float> expected = RandomLogits(kVocabulary);
  expected[5] = -kInfinity;
  DeviceData data(*backend);
  float* logits = data.Put(expected);
  backend->Run(BiasOp{kLogitRows, kVocabulary, logits, nullptr, nullptr, data.Put(offsets)});
  for (size_t i = 0; i < expected.size(); ++i) expected[i] += offsets[i / kVocabulary];
  EXPECT_EQ(data.Get(logits, std::ssize(expected)), expected);
}

TEST_P(BackendTest, LogprobsAreTheLogSoftmaxOfWhatIsAllowed) {
  for (const int vocabulary : {3, 331, 5003}) {
    std::vector<float> logits = RandomLogits(vocabulary);
    logits[1] = -kInfinity;
    logits.back() = 200;  // whose exponential no float holds
    const std::vector<int32_t> ids = {0, 1, 1, 2, 0, vocabulary - 1};
    DeviceData data(*backend);
    TokenLogprob* results = data.Put(std::vector<TokenLogprob>(ids.size()));
    ReserveAndRun(*backend,
                  LogprobsOp{kLogitRows, vocabulary, data.Put(logits), 2, data.Put(ids), results});
    const std::vector<TokenLogprob> actual = data.Get(results, std::ssize(ids));
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto row = std::span(logits).subspan(i / 2 * vocabulary, vocabulary);
      double total = 0;
      for (const double logit : row) total += std::exp(logit);
      EXPECT_EQ(actual[i].token, ids[i]);
      EXPECT_THAT(actual[i].logprob, testing::FloatNear(row[ids[i]] - std::log(total), 2e-5F));
    }
  }
}

TEST_P(BackendTest, ShortlistsOfAnyShapeMatchTheReference) {
  for (const LogitShape shape : {LogitShape::kBell, LogitShape::kFlat, LogitShape::kEqual}) {
    for (const int count : {1, 20, kMaxShortlist}) {
      const SampleCase spec{
          .rows = 2, .vocabulary = 8321, .settings = {.top_k = count}, .shape = shape};
      EXPECT_EQ(Solve<ShortlistProblem>(*backend, spec), Solve<ShortlistProblem>(*reference, spec))
          << static_cast<int>(shape) << ", " << count;
    }
  }
}

// Past 64 rows, a GPU takes a second launch. Masks leave some of its slices with no finite logit.
TEST_P(BackendTest, EveryRowOfALargeBatchHasItsOwnShortlistAndLogprobs) {
  const SampleCase spec{.rows = 67, .vocabulary = 260, .settings = {.top_k = 260}, .masked = true};
  EXPECT_EQ(Solve<ShortlistProblem>(*backend, spec), Solve<ShortlistProblem>(*reference, spec));
  const std::vector<TokenLogprob> actual = Solve<LogprobsProblem>(*backend, spec);
  const std::vector<TokenLogprob> expected = Solve<LogprobsProblem>(*reference, spec);
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_EQ(actual[i].token, expected[i].token);
    ASSERT_THAT(actual[i].logprob, testing::FloatNear(expected[i].logprob, 2e-5F));
  }
}

}  // namespace bitsift
