#include <cstdlib>

#include "kernels/devices.h"
#include "tests/server/gguf/fixtures.h"

namespace bitsift {
namespace {

class GpuGgufTest : public testing::TestWithParam<const char*> {};

// Every type of tensor, and experts of several. The other files differ only in how they load.
INSTANTIATE_TEST_SUITE_P(Files, GpuGgufTest, testing::Values("llama", "qwen3moe"),
                         [](const auto& info) { return info.param; });

TEST_P(GpuGgufTest, ScoresAsTransformersDoesWithTheDecodedWeights) {
  const absl::Status gpu = OpenDevice("cuda", 1).status();
  if (!gpu.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpu;
  const GgufFixture fixture(GetParam());
  const std::vector tokens(fixture.tokens.begin(), fixture.tokens.begin() + 41);
  const auto model = Load(fixture.path, "cuda", {.max_batch = 2});
  // The GPU multiplies in 16 bits.
  EXPECT_LT(MeanDifference(Score(*model, tokens, 34), fixture.logprobs), 0.02);
}

}  // namespace
}  // namespace bitsift
