#include <array>
#include <cstdlib>

#include "kernels/cuda/experts/experts.h"
#include "tests/kernels/problems.h"

namespace bitsift {
namespace {

// Results cannot show this: a layer that has lost its cache reads its experts from the host.
TEST(CachedExperts, ASecondCacheLeavesTheFirstInUse) {
  const auto backend = CreateCudaBackend(0);
  if (!backend.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr)
    GTEST_SKIP() << backend.status();
  ASSERT_OK(backend.status());
  constexpr QuantFormat kFormat{Codec::kInt4, 32};
  const ExpertsCase spec{"", kFormat, 3, 8, 2, 64, 64};
  ExpertsProblem first(**backend, spec, Residence::kHost);
  ExpertsProblem second(**backend, spec, Residence::kHost);
  const int64_t expert_bytes = gpu::kExpertStacks * QuantMatrix::BytesOf(kFormat, 64, 64);

  gpu::CachedExperts caches;
  ASSERT_OK(caches.Add({}, std::array{first.op().weights}, 3 * expert_bytes).status());
  ASSERT_OK(caches.Add({}, std::array{second.op().weights}, 5 * expert_bytes).status());
  EXPECT_EQ(caches.LayerOf(first.op().weights).cache.slots, 3);
  EXPECT_EQ(caches.LayerOf(second.op().weights).cache.slots, 5);
}

}  // namespace
}  // namespace bitsift
