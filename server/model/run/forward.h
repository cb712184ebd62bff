// The one forward pass, which serving, the probe at load and the quantizer all drive.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/model/blocks/model_weights.h"
#include "server/model/heads/head.h"

namespace bitsift::model {

// The most that one step may have.
struct ForwardLimits {
  // With as many rows of logits at a time as suit the device.
  static ForwardLimits For(const DeviceInfo& device, int tokens, int sequences, int context);

  int tokens = 0;
  int sequences = 0;
  int context = 0;
  int logit_rows = 0;
  bool keeps_hidden_states = false;  // for an MTP head
};

// Holds the residual stream, the activations and the logits. The constructor sizes them by
// recording the largest step once, with no device and no weights.
class Forward {
 public:
  // The model must outlive it.
  Forward(const ModelSpec& model, const ForwardLimits& limits);
  Forward(const Forward&) = delete;
  Forward& operator=(const Forward&) = delete;

  // What Allocate takes, besides the scratch memory that the back end needs for largest_ops().
  int64_t DeviceBytes() const { return pass_.DeviceBytes() + head_.DeviceBytes(); }
  std::span<const Op> largest_ops() const { return largest_; }
  absl::Status Allocate(Backend& backend, int threads);

  // Starts the list of a step's operations.
  Pass& Begin(const StepInputs& inputs, int input_bits);

  // From the step's tokens through the first `layers` layers. `state_of` finds a layer's own state.
  //
  // The layers after the last that keeps state matter only to the tokens that samples follow. If
  // the step has those as `sampled`, no others pass through such layers. Returns the inputs of the
  // tokens that are then in the residual stream.
  //
  // A model that keeps hidden states ends by storing each token's, and an MTP head each sample's.
  StepInputs RecordLayers(const ModelWeights& weights, StepInputs inputs, int layers,
                          absl::FunctionRef<StateView(int layer, const StepInputs&)> state_of);

  // Whether a stager that narrows would spare any work.
  bool CanNarrow() const;

  Pass& pass() { return pass_; }
  const Head& head() const { return head_; }

  // A stand-in that has only a shape, for recording before Allocate. It lives as long as this does.
  const Weights* ShapeOf(int64_t rows, int64_t columns, int slices = 1);

 private:
  void RecordLargestStep(const ForwardLimits& limits);

  const ModelSpec& model_;
  int stateful_layers_;  // up to the last that keeps state
  bool keeps_hidden_states_;
  Pass pass_;
  Head head_;
  std::deque<Weights> shapes_;
  std::vector<Op> largest_;  // their weights are in `shapes_`
};

}  // namespace bitsift::model
