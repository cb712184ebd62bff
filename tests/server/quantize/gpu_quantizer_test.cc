#include <cstdlib>

#include "tests/server/quantize/jobs.h"

namespace bitsift::quantizer {
namespace {

// Both have a tied head, and so get a mixer. The GPU also does the scoring.
TEST(GpuQuantizerTest, LosesAsLittleAsTheCpu) {
  const absl::Status gpu = OpenDevice("cuda", 1).status();
  if (!gpu.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpu;
  for (const char* family : {"gpt2", "granitemoe"}) {
    EXPECT_LT(DivergenceOf(SeededJob(family, "default", "int5", 2, "cuda")),
              1.5 * DivergenceOf(SeededJob(family, "default", "int5", 2)))
        << family;
  }
}

}  // namespace
}  // namespace bitsift::quantizer
