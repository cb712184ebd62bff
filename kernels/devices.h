#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace bitsift {

struct OpenedDevice {
  std::unique_ptr<Backend> backend;
  std::string why_not_gpu;  // empty on a GPU
};

// Opens "auto", "cpu", "cuda", "cuda:N" or "reference". Only "auto" falls back, to the CPU.
absl::StatusOr<OpenedDevice> OpenDevice(std::string_view name, int threads);

// One for each physical core that this process may run on.
int DefaultThreadCount();

}  // namespace bitsift
