// Linked in place of the trace, where the toolkit lacks CUPTI's headers.

#include "tests/bench/gpu_bench/kernel_trace.h"

namespace bitsift::bench {

absl::StatusOr<std::unique_ptr<KernelTrace>> KernelTrace::Start() {
  return absl::UnavailableError("this build has no CUPTI");
}

}  // namespace bitsift::bench
