#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/json.h"

namespace bitsift::bench {

// Records when each kernel starts and ends, through CUPTI's activity API, which leaves kernels free
// to overlap. CUPTI is opened at run time. A process may start only one, and it never stops.
class KernelTrace {
 public:
  static absl::StatusOr<std::unique_ptr<KernelTrace>> Start();

  virtual ~KernelTrace() = default;

  // The kernels since the last call, which must all have ended, in the order of their starts. Times
  // are nanoseconds from the first start.
  virtual Json Take() = 0;
};

}  // namespace bitsift::bench
