// Runs seeded tokens through a model at load, to see the sizes and offsets of its activations.
// Both come from the weights far more than from the text, so the tokens need no tokenizer.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "server/model/blocks/model_weights.h"

namespace bitsift::model {

// What one layer's attention gets.
struct AttentionSample {
  AttentionShape shape;
  float scale = 1;  // of the scores
  // A score cap or a sink would notice if all of a query's scores moved by one amount.
  bool needs_plain_scores = false;
  int layer = 0;              // that owns the cache
  bool borrows_keys = false;  // the queries are a later layer's
  // [tokens][shape.qkv_width()], normed. Each token is rotated as at a position of its own, drawn
  // from the model's whole context: a channel that RoPE turns slowly must not seem constant.
  std::vector<float> qkv;

  int64_t tokens() const { return std::ssize(qkv) / shape.qkv_width(); }
};

struct ProbeOptions {
  int tokens = 0;                        // or the model's context, if that is less
  int input_bits = 8;                    // as in LinearOp
  bool wants_logits = false;             // for at most ForwardLimits::logit_rows tokens
  std::span<const float> hidden_states;  // for an MTP head: its model's ProbeOutputs::normed
  std::function<void(const AttentionSample&)> visit_layer;  // optional; called for each in order
};

struct ProbeOutputs {
  std::vector<float> normed;  // [tokens][hidden_size], from the final norm
  std::vector<float> logits;  // [tokens][vocabulary], if wanted
};

absl::StatusOr<ProbeOutputs> RunProbe(Backend& backend, const ModelSpec& model,
                                      const ModelWeights& weights, const ProbeOptions& options);

}  // namespace bitsift::model
