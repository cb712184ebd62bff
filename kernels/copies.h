// Copies between the host and a device that wait for it, and so are not for steps.
#pragma once

#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/backend.h"

namespace bitsift {

template <typename T>
absl::StatusOr<Buffer> CopyToDevice(Backend& backend, const std::vector<T>& values) {
  const int64_t bytes = std::span(values).size_bytes();
  ASSIGN_OR_RETURN(Buffer buffer, backend.Allocate(bytes));
  backend.Upload(buffer.get(), values.data(), bytes);
  RETURN_IF_ERROR(backend.Finish());
  return buffer;
}

// A null array comes back empty.
template <typename T>
absl::StatusOr<std::vector<T>> CopyToHost(Backend& backend, const T* array, int64_t count) {
  std::vector<T> values(array != nullptr ? count : 0);
  backend.Download(values.data(), array, std::span(values).size_bytes());
  RETURN_IF_ERROR(backend.Finish());
  return values;
}

}  // namespace bitsift
