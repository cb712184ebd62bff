#include <cstdlib>

#include "kernels/devices.h"
#include "tests/server/model/every_token.h"
#include "tests/server/model/quantized_fixtures.h"

namespace bitsift::model {
namespace {

class GpuImportTest : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Formats, GpuImportTest, testing::ValuesIn(kQuantizedFixtures),
                         [](const auto& info) { return info.param; });

TEST_P(GpuImportTest, ScoresEveryTokenAsTheDecodedWeightsDo) {
  const absl::Status gpu = OpenDevice("cuda", 1).status();
  if (!gpu.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpu;
  const std::string name = Quantized(GetParam());
  EXPECT_TRUE(ScoresEveryToken({ModelFixture(name), ExpectedOf(name), "cuda", kGpuTolerance}));
}

}  // namespace
}  // namespace bitsift::model
