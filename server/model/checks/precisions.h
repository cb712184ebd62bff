// Checks on a loaded model which roundings it can take. What it cannot take gets more bits.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "server/model/checks/kv_format.h"
#include "server/model/load/weight_source.h"

namespace bitsift::model {

// The choices depend on the weights, the device and the type of KV cache that was asked for, and on
// no size that a server is given.
struct Precisions {
  static constexpr int kLongProbeTokens = 256;

  // As they stand before the model is checked.
  static Precisions AsAsked(const ModelSpec& model, const ModelOptions& options) {
    return {.kv_formats = std::vector(model.layers.size(), KvFormat{options.kv_type})};
  }

  std::vector<KvFormat> kv_formats;  // for each layer
  int input_bits = 8;                // as in LinearOp
  std::vector<float> head_bias;      // for each logit, or empty
  // Whether a coarse run may sample from the head's upper plane. Not if the head's rows or inputs
  // are mostly their mean, which multiplies that plane's error.
  bool coarse_head = true;
  std::vector<std::string> notes;  // for the log
};

// Random weights are not checked. An MTP head needs its model's SampleHiddenStates.
absl::StatusOr<Precisions> ChoosePrecisions(const WeightSource& source, Backend& backend,
                                            const ModelWeights& weights,
                                            const ModelOptions& options,
                                            std::span<const float> hidden_states = {});

// [some tokens][hidden size], from the final norm.
absl::StatusOr<std::vector<float>> SampleHiddenStates(const ModelSpec& model, Backend& backend,
                                                      const ModelWeights& weights);

}  // namespace bitsift::model
