// Proves a GPU's kernels on a loaded model before it serves. That also loads every kernel and
// captures every graph that a request could need.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/gpu_backend.h"
#include "server/model/model.h"

namespace bitsift::model {

struct SelfCheckReport {
  absl::Duration time;
  int graphs = 0;       // of this model
  int timed_cases = 0;  // shapes and batches whose kernels were chosen by timing them now
  std::vector<std::string> notes;  // for what was turned off or rejected, with the reason
};

// What the self-check needs of a model, beyond its steps.
class CheckableModel : public Model {
 public:
  struct Outcome {
    std::vector<float> residual;  // of all the tokens, after the last layer that ran
    std::vector<SampleResult> samples;
  };

  virtual int layers() const = 0;
  // How many layers, from the first, have each kind of layer with another after it.
  virtual int varied_layers() const = 0;

  // Runs a step through the first `layers` layers and the head, and waits for it. Only a step
  // through all of them can be a graph.
  virtual absl::StatusOr<Outcome> RunStep(const StepPlan& plan, int layers) = 0;

  // Captures the graph that Submit would launch for the plan. Returns whether that made a new one.
  virtual bool CaptureStep(const StepPlan& plan) = 0;

  virtual void NotePassed(const SelfCheckReport& report) = 0;
};

inline constexpr const char* kFailsWithoutFastPaths =
    "the GPU fails its self-check with every fast path off";

// Leaves `gpu`, the back end of all the models, with the most fast paths that they all pass with.
// Fails if one cannot pass without any, or if a fault ends the CUDA context. The KV caches hold
// rubbish afterwards. An MTP head must come after its model, whose check leaves the hidden state
// that the head's steps read.
absl::Status RunSelfCheck(std::span<CheckableModel* const> models, GpuBackend& gpu);

}  // namespace bitsift::model
