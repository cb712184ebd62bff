// A loaded model: it stages each step, records the forward pass, and runs that on its back end.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "server/model/checks/self_check.h"
#include "server/model/load/device_weights.h"
#include "server/model/load/kv_cache.h"
#include "server/model/load/memory_plan.h"
#include "server/model/model.h"
#include "server/model/run/decode_buckets.h"
#include "server/model/run/forward.h"
#include "server/model/run/hang_watch.h"
#include "server/model/run/step_inputs.h"
#include "server/model/run/weight_reads.h"

namespace bitsift::model {

class ModelRunner final : public CheckableModel {
 public:
  // Leaves the self-check to the caller.
  static absl::StatusOr<std::unique_ptr<ModelRunner>> Load(const WeightSource& source,
                                                           std::shared_ptr<Backend> backend,
                                                           const ModelOptions& options);
  ~ModelRunner() override;

  const ModelInfo& info() const override { return info_; }
  const StepLimits& limits() const override { return plan_.limits; }
  int logit_rows() const override { return plan_.forward.logit_rows; }

  void Submit(const StepPlan& plan) override { SubmitLayers(plan, spec_.layer_count()); }
  absl::StatusOr<std::span<const RunResult>> Collect() override;
  int64_t decoded_bytes() const override { return decoded_bytes_; }
  absl::Status ReadLogits(std::span<float> logits) override;

  int layers() const override { return spec_.layer_count(); }
  int varied_layers() const override;
  absl::StatusOr<Outcome> RunStep(const StepPlan& plan, int layers) override;
  bool CaptureStep(const StepPlan& plan) override;
  void NotePassed(const SelfCheckReport& report) override;

 private:
  // What a step keeps to itself while it is in flight.
  struct Step {
    Buffer staged_inputs;
    Buffer downloaded_samples;
    Buffer downloaded_alternatives;
    StepResults results;
    Scan scan;
    bool is_check = false;      // a self-check's, whose scan says nothing of requests' scans
    std::vector<int32_t> rows;  // for each of the plan's samples, its row of the results
    Fence done = 0;
  };

  ModelRunner(const WeightSource& source, std::shared_ptr<Backend> backend,
              const ModelOptions& options)
      : backend_(std::move(backend)),
        spec_(source.model()),
        reads_(source),
        hang_watch_(options.step_timeout, AsGpu(*backend_) != nullptr ? options.on_hang : nullptr) {
  }

  absl::StatusOr<Precisions> Probe(const WeightSource& source, const ModelOptions& options);
  absl::Status AddHeadCopy(const WeightSource& source, const MemoryBudget& budget,
                           const Precisions& precisions, const ModelOptions& options);
  bool MayScan(const ModelOptions& options) const {
    return !options.full_head && !backend_->device().forbids_rescoring;
  }
  void Describe(const Precisions& precisions, const ModelOptions& options);
  absl::Status AllocateBuffers(const Precisions& precisions, const ModelOptions& options);
  Step& StepNumber(int64_t number) { return steps_[number % kMaxStepsInFlight]; }

  void SubmitLayers(const StepPlan& plan, int layers);
  // Stages the plan for the next step, padded to its bucket if it is to run `as_graph`.
  StepInputs Stage(const StepPlan& plan, bool as_graph);

  // A step's operations. Those of `graph` come first, and are the same in each step of a bucket.
  struct StepOps {
    std::span<const Op> graph;
    std::span<const Op> rest;
  };
  StepOps Record(const StepInputs& inputs, int layers, bool as_graph);

  std::shared_ptr<Backend> backend_;  // first, as all memory below is its own
  ModelSpec spec_;
  WeightReads reads_;
  std::optional<ScanPolicy> scan_policy_;  // if the head is selective
  HangWatch hang_watch_;
  ModelInfo info_;
  MemoryPlan plan_;
  DeviceWeights weights_;

  size_t input_bytes_ = 0;  // of the largest step
  Buffer inputs_;
  Buffer samples_;  // a step reads those of the one before, and then writes its own
  Buffer history_;
  Buffer head_bias_;
  KvCache cache_;

  int input_bits_ = 8;
  std::optional<Forward> forward_;
  std::optional<StepStager> stager_;
  StepPlan padded_;
  std::array<Step, kMaxStepsInFlight> steps_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
  int64_t decoded_bytes_ = 0;
  uint32_t rescored_rows_ = 0;  // as of the last step that was collected
};

}  // namespace bitsift::model
