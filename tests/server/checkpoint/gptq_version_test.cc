#include "server/checkpoint/importers/gptq_version.h"

#include <cmath>
#include <vector>

#include "kernels/random.h"
#include "tests/testing.h"

namespace bitsift::checkpoint {
namespace {

using enum GptqVersion;

struct Weights {
  int bits = 8;
  int modules = 48;
  int groups = 4096;  // in each
  double lean = 0;    // of all modules' zero points, in steps
};

// Zero points of groups whose least and greatest weights vary alike. At 8 bits they spread as
// GPT-2's do: by about 20 steps in a module, and 0.6 between the modules' means.
std::vector<ZeroPointSummary> Summarize(const Weights& weights, GptqVersion version) {
  const int top = (1 << weights.bits) - 1;
  std::vector<ZeroPointSummary> modules;
  for (int module = 1; module <= weights.modules; ++module) {
    const double lean = weights.lean + top * (RandomUnit(0, module) - 0.5) / 128;
    std::vector<uint8_t> stored(weights.groups);
    for (int64_t group = 0; group < weights.groups; ++group) {
      const double below = 1 + 1.2 * RandomUnit(module, 2 * group);
      const double above = 1 + 1.2 * RandomUnit(module, 2 * group + 1);
      stored[group] = std::lround(top * below / (below + above) + lean) - (version == kV1 ? 1 : 0);
    }
    modules.push_back(ZeroPointSummary::Of(stored, weights.bits));
  }
  return modules;
}

TEST(GptqVersionTest, IsFoundAtEveryWidthWhateverTheLabel) {
  for (const int bits : {2, 3, 4, 8}) {
    for (const GptqVersion version : {kV1, kV2}) {
      const std::vector modules = Summarize({.bits = bits}, version);
      EXPECT_EQ(FindGptqVersion(modules, kV1).value(), version) << bits;
      EXPECT_EQ(FindGptqVersion(modules, kV2).value(), version) << bits;
    }
  }
}

TEST(GptqVersionTest, AtEightBitsALeanOrNoiseDoesNotOverturnTheLabel) {
  for (const GptqVersion version : {kV1, kV2}) {
    for (const Weights& weights :
         {Weights{.lean = 0.3}, Weights{.lean = -0.3}, Weights{.modules = 4, .groups = 64}}) {
      EXPECT_EQ(FindGptqVersion(Summarize(weights, version), version).value(), version);
    }
  }
}

TEST(GptqVersionTest, RefusesWhatIsNotClear) {
  const auto not_clear = IsError(absl::StatusCode::kInvalidArgument, "do not clearly fit");
  EXPECT_THAT(FindGptqVersion(Summarize({.lean = -1}, kV1), kV2).status(), not_clear);
  std::vector mixed = Summarize({.bits = 4}, kV1);
  for (const ZeroPointSummary& module : Summarize({.bits = 4}, kV2)) mixed.push_back(module);
  EXPECT_THAT(FindGptqVersion(mixed, kV1).status(), not_clear);
}

}  // namespace
}  // namespace bitsift::checkpoint
