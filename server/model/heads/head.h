// From the residual stream to tokens, reading no more of the head than each sample needs.
#pragma once

#include <algorithm>

#include "server/model/load/memory_plan.h"
#include "server/model/run/step_inputs.h"
#include "server/model/spec/tensors.h"

namespace bitsift {

class Head {
 public:
  // The back end and the weights must outlive it.
  static absl::StatusOr<Head> Create(Backend& backend, const ModelWeights& weights,
                                     const ModelConfig& config, const MemoryPlan& plan);

  // Whether samples may use HeadMode::kScanned with this matrix.
  static bool CanScan(const Weights& matrix) {
    return matrix.format().codec == Codec::kInt4Plus4 && matrix.format().is_plain() &&
           matrix.columns() <= kMaxRescoredColumns;
  }

  // `rescored_rows` is RescoreOp::rows_read.
  void Sample(const StepInputs& inputs, const float* residual, const int32_t* history,
              SampleResult* results, uint32_t* rescored_rows);

  // [samples][alternative_count()], if the last step wanted them.
  const TokenLogprob* alternatives() const { return As<TokenLogprob>(alternatives_); }
  int alternative_count() const { return std::min(vocabulary(), kMaxAlternatives); }

  // Those of the last MemoryPlan::logit_rows samples at most.
  const float* logits() const { return As<float>(logits_); }

  // Until it is given null, operations are added to the list and not run.
  void RecordInto(std::vector<Op>* ops) { recording_ = ops; }

 private:
  void Run(const Op& op) {
    if (recording_ == nullptr) return backend_->Run(op);
    recording_->push_back(op);
  }

  Head(Backend& backend, const ModelWeights& weights, const ModelConfig& config, int rows)
      : backend_(&backend),
        mixer_(&weights.head_mixer),
        weights_(&weights.head),
        mean_(weights.head_mean),
        scale_(1 / config.logit_divisor),
        cap_(config.logit_cap),
        rows_(rows) {}

  void ComputeLogits(const StepInputs& inputs, const float* residual, int first, int end,
                     uint32_t* rescored_rows);
  void AddMeanLogit(const float* residual, const int32_t* tokens, int rows);
  int vocabulary() const { return static_cast<int>(weights_->matrices[0]->rows()); }

  Backend* backend_;
  std::vector<Op>* recording_ = nullptr;
  int input_bits_ = 8;
  const Projection* mixer_;
  const Projection* weights_;
  const Weights* mean_;
  float scale_;
  float cap_;
  int rows_;
  Buffer mixed_;
  Buffer logits_;
  Buffer alternatives_;
  Buffer shortlists_;  // in turn RescoreOp's scratch, the mean logits and the alternatives' ids
};

}  // namespace bitsift
