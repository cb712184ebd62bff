// A 4-bit copy of the head, which a scan reads in place of a head that has no upper plane.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/model/load/weight_source.h"

namespace bitsift::model {

// The size of the copy, or 0 if the head needs none, or one would not be worth its memory.
int64_t HeadCopyBytes(const WeightSource& source);

// Reads the head again, as LoadWeights did, and gives its DitheredCopy.
absl::StatusOr<std::unique_ptr<Weights>> LoadHeadCopy(const WeightSource& source, Backend& backend,
                                                      int threads);

}  // namespace bitsift::model
