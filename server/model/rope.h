// Rotary position embeddings.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/thread_pool.h"
#include "server/model/family.h"

namespace bitsift {

struct Rope {
  // The angle by which each pair of a head's elements turns from one position to the next.
  std::vector<float> frequencies;
  // LongRoPE has others for a context of more than `short_context` positions.
  std::vector<float> long_frequencies;
  double short_context = 0;
  float magnitude = 1;           // of the cosines and sines
  double stretched_context = 0;  // what YaRN makes of the original context

  int size() const { return static_cast<int>(2 * frequencies.size()); }
};

// As config.json sets it, under the old keys or the new ones: one for all layers, or a second for
// those with a window. An unknown kind of scaling, or an unknown setting, is an error.
absl::StatusOr<std::vector<Rope>> ReadRopes(const Json& config, const RopeKeys& keys, int head_size,
                                            int context);

// AttentionOp::rope for the first `positions` of a model that serves `context`. Keys are turned
// before they are cached and shared, so no sequence's own length has a say.
std::vector<float> RopeTable(const Rope& rope, int context, int positions, ThreadPool& pool);

}  // namespace bitsift
