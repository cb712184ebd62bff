// The one forward pass.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "server/model/device_weights.h"
#include "server/model/head.h"
#include "server/model/layer_pass.h"
#include "server/model/memory_plan.h"
#include "server/model/model.h"
#include "server/model/step_inputs.h"
#include "server/model/weight_reads.h"

namespace bitsift {

class Transformer final : public Model {
 public:
  static absl::StatusOr<std::unique_ptr<Model>> Load(const WeightSource& source,
                                                     std::unique_ptr<Backend> backend,
                                                     const ModelOptions& options);
  ~Transformer() override;

  const ModelInfo& info() const override { return info_; }
  const StepLimits& limits() const override { return plan_.limits; }
  int logit_rows() const override { return plan_.logit_rows; }

  void Submit(const StepPlan& plan) override;
  absl::StatusOr<std::span<const SampleResult>> Collect() override;
  std::span<const Alternatives> alternatives() const override { return alternatives_; }
  int64_t decoded_bytes() const override { return decoded_bytes_; }
  absl::Status ReadLogits(std::span<float> logits) override;

 private:
  // What a step keeps to itself while it is in flight.
  struct Step {
    Buffer staged_inputs;
    Buffer downloaded_samples;
    Buffer downloaded_alternatives;
    bool has_alternatives = false;
    std::vector<int32_t> rows;  // where each of the plan's samples is among them
    Fence done = 0;
  };

  Transformer(const WeightSource& source, std::unique_ptr<Backend> backend)
      : backend_(std::move(backend)), config_(source.config()), reads_(source) {}

  absl::Status AllocateBuffers();
  Step& StepNumber(int64_t number) { return steps_[number % kMaxStepsInFlight]; }

  void RunLayers(const StepInputs& inputs);
  void Embed(const StepInputs& inputs);

  std::unique_ptr<Backend> backend_;  // first, as all memory below is its own
  ModelConfig config_;
  WeightReads reads_;
  ModelInfo info_;
  MemoryPlan plan_;
  DeviceWeights weights_;

  Buffer inputs_;
  Buffer samples_;  // a step reads those of the one before, and then writes its own
  Buffer history_;
  Buffer cache_;

  std::optional<LayerPass> pass_;
  std::optional<Head> head_;
  std::optional<StepStager> stager_;
  StepPlan padded_;
  std::vector<SampleResult> results_;  // in the plan's order
  std::vector<Alternatives> alternatives_;
  std::array<Step, kMaxStepsInFlight> steps_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
  int64_t decoded_bytes_ = 0;
};

}  // namespace bitsift
