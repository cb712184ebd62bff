#include "server/model/run/weight_reads.h"

#include <algorithm>

namespace bitsift::model {

WeightReads::WeightReads(const WeightSource& source) : vocabulary_(source.model().vocabulary) {
  if (const auto mixtures = BlocksOf<MixtureSpec>(source.model()); !mixtures.empty()) {
    experts_ = mixtures[0]->experts;
    choices_ = mixtures[0]->choices;
  }
  for (const TensorSpec& spec : source.tensors()) {
    const int64_t bytes = source.Summarize(spec).bytes;
    if (spec.role == TensorRole::kLayerMatrix || spec.role == TensorRole::kRouterMatrix ||
        spec.role == TensorRole::kMixerMatrix) {
      layer_bytes_ += bytes;
    } else if (spec.role == TensorRole::kExpertMatrix) {
      expert_bytes_ += bytes;
    } else if (spec.role == TensorRole::kVocabularyMatrix) {
      head_bytes_ = bytes;  // the last such matrix is the head's
    }
  }
}

int64_t WeightReads::OfStep(const StepInputs& inputs, int tokens) const {
  const int64_t chosen = std::min(tokens * choices_, experts_);
  const int64_t layers = layer_bytes_ + expert_bytes_ / experts_ * chosen;
  return (inputs.coarse_tokens >= tokens ? layers / 2 : layers) + OfHead(inputs);
}

int64_t WeightReads::OfRescoring(int64_t rows) const {
  const int64_t bytes = head_bytes_ * std::min(rows, vocabulary_) / vocabulary_;
  return copy_bytes_ > 0 ? bytes : bytes / 2;
}

int64_t WeightReads::OfHead(const StepInputs& inputs) const {
  const auto samples = [&](HeadMode mode) -> int64_t {
    const int index = static_cast<int>(mode);
    return inputs.mode_starts[index + 1] - inputs.mode_starts[index];
  };
  const int64_t copy = samples(HeadMode::kScanned) > 0 ? copy_bytes_ : 0;
  if (samples(HeadMode::kWhole) > 0) return head_bytes_ + copy;
  const int64_t allowed =
      (samples(HeadMode::kAllowedCoarse) + samples(HeadMode::kAllowed)) * inputs.most_allowed;
  const int64_t whole_rows = std::min(allowed, vocabulary_);
  if (copy > 0) return head_bytes_ * whole_rows / vocabulary_ + copy;
  const bool reads_upper_plane = samples(HeadMode::kScanned) > 0 || samples(HeadMode::kCoarse) > 0;
  const int64_t half_rows = reads_upper_plane ? vocabulary_ - whole_rows : 0;
  return head_bytes_ * (2 * whole_rows + half_rows) / (2 * vocabulary_);
}

}  // namespace bitsift::model
