#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/gpu_options.h"

namespace bitsift {

struct OpenedDevice {
  std::unique_ptr<Backend> backend;
  std::string why_not_gpu;  // empty on a GPU
};

// Opens "auto", "cpu", "cuda", "cuda:N" or "reference". Only "auto" falls back, to the CPU,
// and not if 8-bit activations are asked for.
absl::StatusOr<OpenedDevice> OpenDevice(std::string_view name, int threads,
                                        const GpuOptions& options = {});

// All the fast paths but those named in a list such as "wgmma,graphs".
absl::StatusOr<FastPaths> FastPathsWithout(const std::string& names);

// One for each physical core that this process may run on, within its cgroup's quota.
int DefaultThreadCount();

}  // namespace bitsift
