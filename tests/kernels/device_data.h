// Moving test data to and from a back end. A failure throws, which fails a test or a benchmark.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "base/status.h"
#include "kernels/backend.h"
#include "tests/kernels/cases.h"

namespace bitsift {

inline void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Require(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

// Grows the back end's scratch memory for the operation, and runs it.
inline void ReserveAndRun(Backend& backend, const Op& op) {
  Require(backend.Reserve({&op, 1}));
  backend.Run(op);
}

// Owns arrays on a device. Each is its own allocation, so that a stray access can be caught.
class DeviceData {
 public:
  explicit DeviceData(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }

  template <typename T>
  T* Put(const std::vector<T>& values) {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    T* device = As<T>(buffers_.emplace_back(Require(backend_.Allocate(bytes))));
    backend_.Upload(device, values.data(), bytes);
    Require(backend_.Finish());
    return device;
  }

  template <typename T>
  std::vector<T> Get(const T* device, int64_t count) const {
    std::vector<T> values(count);
    backend_.Download(values.data(), device, count * sizeof(T));
    Require(backend_.Finish());
    return values;
  }

  // A batch of these runs, where run i has the page table tables[i]. With a window, the batch
  // has only the entries that Batch requires, and any access before the first of them faults.
  Batch PutBatch(const std::vector<RunCase>& runs, const std::vector<std::vector<int32_t>>& tables,
                 int window = 0);

 private:
  const int32_t* PutAfterGuardPage(const std::vector<int32_t>& values);

  Backend& backend_;
  std::vector<Buffer> buffers_;
};

// Page tables for the runs, which use pages 0 to PagesOf(runs) - 1 in a shuffled order.
std::vector<std::vector<int32_t>> ShuffledTables(const std::vector<RunCase>& runs);
int64_t PagesOf(const std::vector<RunCase>& runs);

// Uniform in [low, high).
std::vector<float> RandomFloats(int64_t count, uint64_t seed, float low = -1, float high = 1);

}  // namespace bitsift
