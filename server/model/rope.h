// Rotary position embeddings.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/thread_pool.h"

namespace bitsift {

// The angle by which each pair of a head's elements turns from one position to the next, as
// config.json sets it under the old keys or the new ones. An unknown kind of scaling is an error.
absl::StatusOr<std::vector<float>> RopeFrequencies(const Json& config, int head_size,
                                                   double default_base);

// AttentionOp::rope for this many positions.
std::vector<float> RopeTable(const std::vector<float>& frequencies, int positions,
                             ThreadPool& pool);

}  // namespace bitsift
