// Which kernels ran, so that a result says what was measured and not only what was asked for.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "base/json.h"

namespace bitsift::bench {

// The kernel and grid of each launch that `work` makes or captures through gpu::Launch.
Json LaunchesOf(absl::FunctionRef<void()> work);

// Without its namespaces and parameters.
std::string KernelName(const char* mangled);

}  // namespace bitsift::bench
