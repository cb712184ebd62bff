#include <cstdlib>

#include "kernels/devices.h"
#include "tests/server/gguf/fixtures.h"
#include "tests/server/model/every_token.h"

namespace bitsift::checkpoint {
namespace {

class GpuGgufTest : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Files, GpuGgufTest, testing::ValuesIn(kGgufFixtures),
                         [](const auto& info) { return info.param; });
// Those with quantized tensors.
INSTANTIATE_TEST_SUITE_P(Families, GpuGgufTest,
                         testing::Values("qwen35", "qwen35moe", "gemma4", "gemma4_moe", "gpt_oss",
                                         "deepseek2"),
                         [](const auto& info) { return info.param; });

TEST_P(GpuGgufTest, ScoresEveryTokenAsTransformersDoesWithTheDecodedWeights) {
  const absl::Status gpu = OpenDevice("cuda", 1).status();
  if (!gpu.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpu;
  const GgufFixture fixture(GetParam());
  const model::Expected expected = model::Shortened({fixture.tokens, fixture.logprobs}, 41);
  EXPECT_TRUE(model::ScoresEveryToken({fixture.path, expected, "cuda", model::kGpuTolerance}));
}

}  // namespace
}  // namespace bitsift::checkpoint
