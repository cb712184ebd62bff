// A loaded model: it stages each step, records the forward pass, and runs that on its back end.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "server/model/checks/self_check.h"
#include "server/model/load/kv_cache.h"
#include "server/model/load/loaded_model.h"
#include "server/model/model.h"
#include "server/model/run/decode_buckets.h"
#include "server/model/run/forward.h"
#include "server/model/run/hang_watch.h"
#include "server/model/run/step_inputs.h"

namespace bitsift::model {

class ModelRunner final : public CheckableModel {
 public:
  // Allocates what the plan has set aside, and leaves the self-check to the caller.
  static absl::StatusOr<std::unique_ptr<ModelRunner>> Create(
      LoadedModels loaded, const std::shared_ptr<Backend>& backend, const ModelOptions& options);
  ~ModelRunner() override;

  const ModelInfo& info() const override { return info_; }
  const StepLimits& limits() const override { return plan_.limits; }
  int logit_rows() const override { return plan_.forward.logit_rows; }

  void Submit(const StepPlan& plan) override { SubmitLayers(plan, spec_.layer_count()); }
  absl::StatusOr<std::span<const RunResult>> Collect() override;
  int64_t decoded_bytes() const override { return decoded_bytes_; }
  ModelRunner* draft_runner() override { return drafter_.get(); }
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

  ModelRunner(LoadedModel loaded, std::shared_ptr<Backend> backend, const ModelOptions& options,
              ModelRunner* target);

  absl::Status AllocateBuffers(int threads);
  bool keeps_hidden_states() const { return plan_.forward.keeps_hidden_states; }
  bool HasValidHiddenSlots(const StepPlan& plan) const;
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
  ModelRunner* target_;               // if this is a drafter, the model that owns it
  ModelSpec spec_;
  WeightReads reads_;
  std::optional<ScanPolicy> scan_policy_;  // if the head is selective
  HangWatch hang_watch_;
  ModelInfo info_;
  RunnerPlan plan_;
  DeviceWeights weights_;
  Precisions precisions_;

  size_t input_bytes_ = 0;  // of the largest step
  Buffer inputs_;
  Buffer samples_;  // a step reads those of the one before, and then writes its own
  Buffer history_;
  Buffer hidden_states_;  // for an MTP head: a row for each slot of the history
  Buffer head_bias_;
  KvCache cache_;

  std::optional<Forward> forward_;
  std::optional<StepStager> stager_;
  StepPlan padded_;
  std::array<Step, kMaxStepsInFlight> steps_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
  int64_t decoded_bytes_ = 0;
  uint32_t rescored_rows_ = 0;  // as of the last step that was collected

  std::unique_ptr<ModelRunner> drafter_;  // last, as an MTP head uses the memory above
};

}  // namespace bitsift::model
