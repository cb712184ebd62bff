// The LM head: from the residual stream to tokens, reading no more rows than each sample needs.
#pragma once

#include <algorithm>

#include "server/model/blocks/ends.h"
#include "server/model/run/step_inputs.h"

namespace bitsift::model {

// Device memory that sampling uses, and that outlives a step.
struct SampleBuffers {
  const int32_t* history = nullptr;  // as RecordTokensOp left it
  SampleResult* results = nullptr;
  uint32_t* rescored_rows = nullptr;  // RescoreOp::rows_read
};

// Like a Pass, it records operations, and has only null pointers until Allocate.
class Head {
 public:
  // A head has room for the logits of `logit_rows` samples at a time. The model must outlive it.
  Head(const ModelSpec& model, int most_samples, int logit_rows);

  int64_t DeviceBytes() const { return floats_.bytes() + ids_.bytes() + logprobs_.bytes(); }
  absl::Status Allocate(Backend& backend);

  // Whether samples may use HeadMode::kScanned with these weights.
  static bool CanScan(const EndWeights& weights) {
    if (weights.head_copy != nullptr) return true;
    const Weights& matrix = *weights.head.matrices[0];
    return matrix.format().codec == Codec::kInt4Plus4 && matrix.format().is_plain() &&
           matrix.columns() <= kMaxRescoredColumns;
  }

  // Picks a token for each of the step's samples.
  void RecordSampling(const EndWeights& weights, const StepInputs& inputs,
                      const SampleBuffers& buffers, Pass& pass) const;

  // Leaves in logits() those of these tokens of the pass, which are at most logit_rows().
  void RecordLogits(const EndWeights& weights, const int32_t* tokens, int count, Pass& pass) const;

  int logit_rows() const { return logit_rows_; }
  // [samples][vocabulary], for the last logit_rows() samples at most.
  const float* logits() const { return logits_; }

  // [samples][alternative_count()], if the last step wanted them.
  const TokenLogprob* alternatives() const { return alternatives_; }
  int alternative_count() const { return std::min(model_->vocabulary, kMaxAlternatives); }
  int64_t AlternativeBytes(int samples) const {
    return int64_t{sizeof(TokenLogprob)} * samples * alternative_count();
  }

 private:
  class Slice;

  void TakeBuffers();

  const ModelSpec* model_;
  int most_samples_;
  int logit_rows_;
  ScratchArena<float> floats_;
  ScratchArena<int32_t> ids_;
  ScratchArena<TokenLogprob> logprobs_;
  float* mixed_ = nullptr;  // the mixer's outputs
  float* logits_ = nullptr;
  float* mean_logits_ = nullptr;
  float* rescore_scratch_ = nullptr;
  int32_t* alternative_ids_ = nullptr;
  TokenLogprob* alternatives_ = nullptr;
};

}  // namespace bitsift::model
