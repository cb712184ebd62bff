#include <cstdlib>

#include "kernels/devices.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/quantized_fixtures.h"

namespace bitsift {
namespace {

class GpuImportTest : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Formats, GpuImportTest, testing::ValuesIn(kQuantizedFixtures),
                         [](const auto& info) { return info.param; });

// The first chunk is a large batch, and the second a small one. The GPU multiplies in 16 bits.
TEST_P(GpuImportTest, ScoresAsTheDecodedWeightsDo) {
  const absl::Status gpu = OpenDevice("cuda", 1).status();
  if (!gpu.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpu;
  const Expected expected = ExpectedOf(Quantized(GetParam()));
  const auto model = Load(ModelFixture(Quantized(GetParam())), "cuda", {.max_batch = 2});
  EXPECT_LT(MeanDifference(Score(*model, expected.tokens, 42), expected.logprobs), 0.02);
}

}  // namespace
}  // namespace bitsift
