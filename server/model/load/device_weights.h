#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/model/load/weight_source.h"

namespace bitsift::model {

// A model's weights on a device, and the memory that they point to.
struct DeviceWeights {
  ModelWeights model;
  int cached_experts = 0;  // the most that the device holds, if they reside on the host
  std::vector<std::unique_ptr<Weights>> matrices;
  std::vector<Buffer> vectors;
};

// Converts and uploads one tensor or stack at a time, so that the host holds no more than one
// besides. An MTP head needs a `lender`, its model's weights, for what its source Borrows.
absl::StatusOr<DeviceWeights> LoadWeights(const WeightSource& source, const ModelOptions& options,
                                          Backend& backend, const EndWeights* lender = nullptr);

}  // namespace bitsift::model
