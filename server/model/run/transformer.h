// The one forward pass.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "server/model/blocks/kv_cache.h"
#include "server/model/blocks/layer_pass.h"
#include "server/model/checks/self_check.h"
#include "server/model/heads/head.h"
#include "server/model/load/device_weights.h"
#include "server/model/load/memory_plan.h"
#include "server/model/model.h"
#include "server/model/run/decode_buckets.h"
#include "server/model/run/hang_watch.h"
#include "server/model/run/step_inputs.h"
#include "server/model/run/weight_reads.h"

namespace bitsift {

class Transformer final : public CheckableModel {
 public:
  static absl::StatusOr<std::unique_ptr<Model>> Load(const WeightSource& source,
                                                     std::unique_ptr<Backend> backend,
                                                     const ModelOptions& options);
  ~Transformer() override;

  const ModelInfo& info() const override { return info_; }
  const StepLimits& limits() const override { return plan_.limits; }
  int logit_rows() const override { return plan_.logit_rows; }

  void Submit(const StepPlan& plan) override { SubmitLayers(plan, config_.layers); }
  absl::StatusOr<std::span<const RunResult>> Collect() override;
  int64_t decoded_bytes() const override { return decoded_bytes_; }
  absl::Status ReadLogits(std::span<float> logits) override;

  int layers() const override { return config_.layers; }
  absl::StatusOr<Outcome> RunStep(const StepPlan& plan, int layers) override;
  bool CaptureStep(const StepPlan& plan) override;

 private:
  // What a step keeps to itself while it is in flight.
  struct Step {
    Buffer staged_inputs;
    Buffer downloaded_samples;
    Buffer downloaded_alternatives;
    StepResults results;
    Scan scan;
    bool is_check = false;      // so what its scan costs says nothing of requests
    std::vector<int32_t> rows;  // where each of the plan's samples is among them
    Fence done = 0;
  };

  Transformer(const WeightSource& source, std::unique_ptr<Backend> backend,
              const ModelOptions& options)
      : backend_(std::move(backend)),
        config_(source.config()),
        reads_(source),
        scan_policy_(config_.vocabulary),
        hang_watch_(options.step_timeout, AsGpu(*backend_) != nullptr ? options.on_hang : nullptr) {
  }

  absl::StatusOr<Precisions> Probe(const WeightSource& source, const ModelOptions& options);
  void Describe(const Precisions& precisions, const ModelOptions& options);
  absl::Status AllocateBuffers(const Precisions& precisions, const ModelOptions& options);
  absl::Status CheckGpu(GpuBackend& gpu);
  Step& StepNumber(int64_t number) { return steps_[number % kMaxStepsInFlight]; }

  void SubmitLayers(const StepPlan& plan, int layers);
  // Stages the plan for the next step, padded to its bucket if it `repeats`.
  StepInputs Stage(const StepPlan& plan, bool repeats);
  // Makes a padded step's operations those of any other with its key.
  StepKey PrepareRepeat(StepInputs& inputs) const;
  std::span<const Op> Record(const StepInputs& inputs, bool with_head);
  RecordTokensOp RecordTokensOf(const StepInputs& inputs) const;
  void Forward(const StepInputs& inputs, int layers, bool with_head);
  void Sample(const StepInputs& inputs);

  std::unique_ptr<Backend> backend_;  // first, as all memory below is its own
  ModelConfig config_;
  WeightReads reads_;
  ScanPolicy scan_policy_;
  HangWatch hang_watch_;
  ModelInfo info_;
  MemoryPlan plan_;
  DeviceWeights weights_;

  Buffer inputs_;
  Buffer samples_;  // a step reads those of the one before, and then writes its own
  std::vector<Op> recorded_;
  Buffer history_;
  Buffer head_bias_;
  KvCache cache_;

  std::optional<LayerPass> pass_;
  std::optional<Head> head_;
  std::optional<StepStager> stager_;
  StepPlan padded_;
  std::array<Step, kMaxStepsInFlight> steps_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
  int64_t decoded_bytes_ = 0;
  uint32_t rescored_rows_ = 0;  // as of the last step that was collected
};

}  // namespace bitsift
