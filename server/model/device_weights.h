#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "base/progress.h"
#include "kernels/backend.h"
#include "server/model/weight_source.h"

namespace bitsift {

// A model's weights on a device, and the memory that they point to.
struct DeviceWeights {
  ModelWeights model;
  const float* rope = nullptr;
  std::vector<std::unique_ptr<Weights>> matrices;
  std::vector<Buffer> vectors;
};

// Converts and uploads one tensor at a time, so that the host holds no more than one besides. The
// RoPE table covers `context` positions.
absl::StatusOr<DeviceWeights> LoadWeights(const WeightSource& source, int context, Backend& backend,
                                          int threads, const Progress& progress);

}  // namespace bitsift
