// Rotary position embeddings.
#pragma once

#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "kernels/ops/attention.h"

namespace bitsift::model {

struct Rope {
  // The angle by which each pair of a head's elements turns from one position to the next.
  std::vector<float> frequencies;
  // LongRoPE has others for every position of a sequence longer than `short_context`.
  std::vector<float> long_frequencies;
  int short_context = 0;
  float magnitude = 1;             // of the cosines and sines
  double stretched_context = 0;    // what YaRN makes of the original context
  double latent_score_factor = 1;  // by which YaRN multiplies the scores of latent attention
  QueryScaling query_scaling;

  int size() const { return static_cast<int>(2 * frequencies.size()); }

  // Whether a sequence within this context can outgrow the short frequencies.
  bool HasLongSequences(int context) const {
    return !long_frequencies.empty() && context > short_context;
  }
};

// The cosines and then the sines of one position.
void WriteRopeRow(std::span<const float> frequencies, float magnitude, int64_t position,
                  float* row);

// AttentionOp::rope, for one of the rope's two lists of frequencies.
std::vector<float> RopeTable(std::span<const float> frequencies, float magnitude, int positions,
                             ThreadPool& pool);

}  // namespace bitsift::model
