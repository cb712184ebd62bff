// The forward pass through one layer, and the activations that it works on.
#pragma once

#include <vector>

#include "server/model/memory_plan.h"
#include "server/model/step_inputs.h"
#include "server/model/tensors.h"

namespace bitsift {

class LayerPass {
 public:
  // The back end and the configuration must outlive it.
  static absl::StatusOr<LayerPass> Create(Backend& backend, const ModelConfig& config,
                                          const MemoryPlan& plan, const ModelOptions& options);

  // From residual() to attended(). `cache` is this layer's.
  void Attend(int layer, const LayerWeights& weights, std::byte* cache, const StepInputs& inputs);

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

 private:
  LayerPass(Backend& backend, const ModelConfig& config, const AttentionShape& attention)
      : backend_(&backend), config_(&config), attention_(attention) {}

  absl::Status UploadRopes(const ModelOptions& options, int positions);
  void Project(const Projection& projection, const StepInputs& inputs, LinearOp op);

  Backend* backend_;
  const ModelConfig* config_;
  AttentionShape attention_;
  Buffer residual_;
  Buffer projected_;
  Buffer attended_;
  Buffer unnormed_;
  Buffer routed_experts_;
  Buffer routed_weights_;
  std::vector<Buffer> ropes_;
};

}  // namespace bitsift
