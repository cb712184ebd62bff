// The forward pass for one prompt at a time, with no state that outlasts the prompt. The probe at
// load and the quantizer use it to look at the activations between operations.
#pragma once

#include <map>
#include <span>

#include "server/model/run/forward.h"

namespace bitsift::model {

class PromptRunner {
 public:
  // Prompts have at most limits.context tokens. The back end and the model must outlive it.
  PromptRunner(Backend& backend, const ModelSpec& model, const ForwardLimits& limits,
               KvType kv_type);

  absl::Status Allocate(int threads);

  // For an MTP head: [any][hidden size], with which a prompt's tokens are joined in turn.
  absl::Status SetHiddenStates(std::span<const float> states);

  // Uploads a prompt that starts at position 0, with a sample after each token, and starts the list
  // of its operations. The device must have finished with the prompt before.
  const StepInputs& Begin(std::span<const int32_t> tokens, int input_bits = 8);

  // There is one step, so a layer overwrites the pages of the one before, unless later layers read
  // those. No recurrent state is kept.
  StateView StateOf(int layer) const;

  void Run(std::span<const Op> ops) {
    for (const Op& op : ops) backend_.Run(op);
  }

  Forward& forward() { return forward_; }

 private:
  Backend& backend_;
  KvType kv_type_;
  StepLimits limits_;
  Forward forward_;
  StepStager stager_;
  size_t input_bytes_;
  Buffer staged_;
  Buffer uploaded_;
  Buffer pages_;
  std::map<int, Buffer> shared_pages_;  // by the layer that writes them
  Buffer hidden_states_;
  int hidden_rows_ = 0;
  StepInputs inputs_;
};

}  // namespace bitsift::model
