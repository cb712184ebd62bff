// The forward pass through one layer, and the activations that it works on.
#pragma once

#include <vector>

#include "server/model/load/memory_plan.h"
#include "server/model/run/step_inputs.h"
#include "server/model/spec/tensors.h"

namespace bitsift {

// One layer's part of the KV cache, as AttentionOp takes it.
struct LayerCache {
  std::byte* pages = nullptr;
  KvType type = KvType::kF16;
  KeySmoothing smoothing;
};

class LayerPass {
 public:
  // The back end and the configuration must outlive it.
  static absl::StatusOr<LayerPass> Create(Backend& backend, const ModelConfig& config,
                                          const MemoryPlan& plan, const ModelOptions& options);

  // From the step's tokens to residual().
  void Embed(const ModelWeights& weights, const StepInputs& inputs);

  // From residual() to attended().
  void Attend(int layer, const LayerWeights& weights, const LayerCache& cache,
              const StepInputs& inputs);

  // The parts of Attend. The first leaves the queries, keys and values in projected().
  void ProjectQkv(const LayerWeights& weights, const StepInputs& inputs);
  AttentionOp AttentionOf(int layer, const LayerWeights& weights, const LayerCache& cache,
                          const StepInputs& inputs) const;

  // All the rest, from attended() to residual().
  void Finish(const LayerWeights& weights, const StepInputs& inputs);

  // The parts of Finish. Expand goes from residual() to projected(), and Route to routes().
  void Expand(const Projection& mlp_input, const StepInputs& inputs);
  void AddToResidual(const Projection& projection, const float* input, const StepInputs& inputs);
  void Route(const Projection& router, const StepInputs& inputs);
  void RunExperts(const LayerWeights& weights, const StepInputs& inputs);

  float* residual() const { return As<float>(residual_); }
  float* projected() const { return As<float>(projected_); }
  float* attended() const { return As<float>(attended_); }
  Routes routes() const {
    return {config_->experts.choices, As<int32_t>(routed_experts_), As<float>(routed_weights_)};
  }

  // Until it is given null, operations are added to the list and not run.
  void RecordInto(std::vector<Op>* ops) { recording_ = ops; }

 private:
  void Run(const Op& op) {
    if (recording_ == nullptr) return backend_->Run(op);
    recording_->push_back(op);
  }

  struct RopeTables {
    Buffer usual;
    Buffer for_short_runs;  // only with LongRoPE, in a context that has long sequences too
  };

  LayerPass(Backend& backend, const ModelConfig& config) : backend_(&backend), config_(&config) {}

  absl::Status UploadRopes(int context, int threads);
  void Project(const Projection& projection, const StepInputs& inputs, LinearOp op);

  Backend* backend_;
  std::vector<Op>* recording_ = nullptr;
  int input_bits_ = 8;
  const ModelConfig* config_;
  Buffer residual_;
  Buffer projected_;
  Buffer attended_;
  Buffer unnormed_;
  Buffer routed_experts_;
  Buffer routed_weights_;
  Buffer zeros_;  // an index for each token, into a table of one row
  std::vector<RopeTables> ropes_;
};

}  // namespace bitsift
