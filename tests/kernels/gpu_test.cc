#include <cstdlib>

#include "kernels/cuda/runtime/cuda_backend.h"
#include "tests/kernels/backend_suite.h"

namespace bitsift {
namespace {

INSTANTIATE_TEST_SUITE_P(Gpu, BackendTest,
                         testing::Values(Subject{"cuda", [] { return CreateCudaBackend(0); },
                                                 Arithmetic::k16Bit,
                                                 std::getenv("BITSIFT_REQUIRE_GPU") != nullptr}),
                         SubjectName);

}  // namespace
}  // namespace bitsift
