// Linked in place of the cuBLASLt baseline, in a build without CUDA.

#include <stdexcept>

#include "tests/bench/workload.h"

namespace bitsift {

std::unique_ptr<Workload> MakeCublasBaseline(Backend& /*gpu*/, const LinearCase& /*spec*/,
                                             int /*copies*/) {
  throw std::runtime_error("this build has no CUDA");
}

}  // namespace bitsift
