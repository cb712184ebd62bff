#pragma once

#include <cstdlib>
#include <memory>

#include "kernels/cuda/runtime/cuda_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/testing.h"

namespace bitsift {

// Skips its tests where there is no GPU, unless one is required.
class GpuFixture : public testing::Test {
 protected:
  void SetUp() override {
    auto created = CreateCudaBackend(0);
    if (!created.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr)
      GTEST_SKIP() << created.status().message();
    ASSERT_OK_AND_ASSIGN(backend, std::move(created));
  }

  std::unique_ptr<Backend> backend;
  std::unique_ptr<Backend> reference = CreateReferenceBackend();
};

}  // namespace bitsift
