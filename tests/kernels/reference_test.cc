// The reference sampler against values worked out from the definitions. The reference's other
// operations meet outside truth in tests/server/model.

#include <cmath>

#include "kernels/reference/reference_backend.h"
#include "tests/kernels/device_data.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

constexpr std::array kProbabilities = {0.1F, 0.4F, 0.2F, 0.3F};

// Samples after the prompt {1} and the reply {3, 3}.
SampleResult SampleOnce(const SampleRequest& request) {
  const auto backend = CreateReferenceBackend();
  DeviceData data(*backend);
  std::vector<float> logits;
  logits.reserve(kProbabilities.size());
  for (const float probability : kProbabilities) logits.push_back(std::log(probability));
  const std::array<int32_t, kPageTokens> history = {1, 3, 3};
  const int32_t row_token = 0;
  SampleResult result;
  backend->Run(SampleOp{data.PutBatch({{2, 1}}, {{0}}), 1, 4, logits.data(), &row_token, &request,
                        history.data(), &result});
  return result;
}

void ExpectShares(SamplingSettings settings, std::array<double, 4> weights) {
  constexpr int kDraws = 4000;
  std::array<int, 4> counts{};
  for (settings.seed = 0; settings.seed < kDraws; ++settings.seed) {
    ++counts.at(SampleOnce({settings, 1}).token);
  }
  for (size_t id = 0; id < counts.size(); ++id) {
    const double share = weights[id] / (weights[0] + weights[1] + weights[2] + weights[3]);
    EXPECT_NEAR(counts[id], kDraws * share, 4 * std::sqrt(kDraws * share * (1 - share))) << id;
  }
}

TEST(ReferenceSampler, FollowsTheTemperature) {
  ExpectShares({}, {1, 4, 2, 3});
  ExpectShares({.temperature = 0.5F}, {1, 16, 4, 9});
  ExpectShares({.temperature = 0}, {0, 1, 0, 0});
}

TEST(ReferenceSampler, FiltersInOrder) {
  ExpectShares({.top_k = 3}, {0, 4, 2, 3});
  ExpectShares({.top_p = 0.75F}, {0, 4, 2, 3});
  ExpectShares({.top_k = 3, .top_p = 0.75F}, {0, 4, 0, 3});
  ExpectShares({.min_p = 0.6F}, {0, 4, 0, 3});
}

TEST(ReferenceSampler, PenalizesTheRightTokens) {
  const float halving = std::log(2.0F);
  ExpectShares({.repetition_penalty = 2}, {0.1, 0.16, 0.2, 0.09});
  ExpectShares({.presence_penalty = halving}, {1, 4, 2, 1.5});
  ExpectShares({.frequency_penalty = halving}, {1, 4, 2, 0.75});
}

TEST(ReferenceSampler, ReportsTheModelsOwnLogprob) {
  const SampleResult result =
      SampleOnce({{.repetition_penalty = 9, .temperature = 0}, 1, -1, true});
  EXPECT_EQ(result.token, 2);
  EXPECT_NEAR(result.logprob, std::log(0.2), 1e-6);
}

}  // namespace
}  // namespace bitsift
