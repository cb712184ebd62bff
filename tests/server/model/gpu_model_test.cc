#include <cstdlib>

#include "kernels/devices.h"
#include "tests/server/model/fixtures.h"

namespace bitsift {
namespace {

class GpuModelTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const absl::Status gpu = OpenDevice("cuda", 1).status();
    if (!gpu.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpu;
    ASSERT_OK(gpu);
  }

  const std::filesystem::path folder = ModelFixture(GetParam());
  const Expected expected = ExpectedOf(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Families, GpuModelTest, testing::ValuesIn(kFixtureFamilies),
                         [](const auto& info) { return info.param; });

// The GPU multiplies in 16 bits, and bf16 keeps only 8 of a value's.
constexpr double kMeanError = 0.02;

TEST_P(GpuModelTest, ScoresAsTransformersDoes) {
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  EXPECT_LT(MeanDifference(Score(*model, expected.tokens, 100), expected.logprobs), kMeanError);
}

// The first chunk is a large batch, and the second a small one.
TEST_P(GpuModelTest, FollowsTheReferenceOnQuantizedWeights) {
  const ModelOptions options{.weights = {*ParseFormat("int4")}, .max_batch = 2};
  EXPECT_LT(MeanDifference(Score(*Load(folder, "cuda", options), expected.tokens, 140),
                           Score(*Load(folder, "reference", options), expected.tokens, 140)),
            kMeanError);
}

TEST_P(GpuModelTest, AStepCanFollowATokenThatTheHostHasNotSeen) {
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  const std::vector prompt(expected.tokens.begin(), expected.tokens.begin() + 14);
  EXPECT_EQ(Continue(*model, prompt, 5, true), Continue(*model, prompt, 5, false));
}

}  // namespace
}  // namespace bitsift
