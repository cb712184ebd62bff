#include "tests/server/model/every_token.h"

#include "tests/server/gguf/fixtures.h"

namespace bitsift::checkpoint {
namespace {

class CpuGgufTest : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Files, CpuGgufTest, testing::ValuesIn(kGgufFixtures),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Families, CpuGgufTest, testing::ValuesIn(kGgufFamilyFixtures),
                         [](const auto& info) { return info.param; });

TEST_P(CpuGgufTest, ScoresEveryTokenAsTransformersDoesWithTheDecodedWeights) {
  const GgufFixture fixture(GetParam());
  EXPECT_TRUE(model::ScoresEveryToken(
      {fixture.path, {fixture.tokens, fixture.logprobs}, "cpu", model::kCpuTolerance}));
  EXPECT_TRUE(model::DecodesAsItScoresAPrompt(fixture.path, fixture.tokens));
}

}  // namespace
}  // namespace bitsift::checkpoint
