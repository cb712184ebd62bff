#include "server/model/heads/head.h"

#include <algorithm>

#include "base/status.h"

namespace bitsift::model {

// Computes the logits of the samples in [first, end). Samples are sorted by HeadMode, so each mode
// is one range of them:
//
//   kCoarse, kScanned, kWhole    one GEMM, in which the first two read only the upper plane
//   kScanned                     then all the bits of the rows that could still win
//   kAllowedCoarse, kAllowed     only the rows of each sample's allowed tokens
//
// A head with a copy has no sample that is kCoarse, and its scan is a GEMM of its own.
class Head::Slice {
 public:
  Slice(const Head& head, const EndWeights& weights, const StepInputs& inputs, int first, int end,
        Pass& pass)
      : head_(head),
        model_(*head.model_),
        weights_(weights),
        inputs_(inputs),
        first_(first),
        end_(end),
        pass_(pass) {
    CHECK(end - first <= head.logit_rows_);
  }

  void Record(uint32_t* rescored_rows) {
    if (model_.head.mixer) RecordMixer();
    const int scanned = StartOf(HeadMode::kScanned);
    const int whole = StartOf(HeadMode::kWhole);
    const int allowed = StartOf(HeadMode::kAllowedCoarse);
    const RescoreOp rescore{Gemm(scanned, whole, 0), inputs_.sample_requests + scanned,
                            head_.rescore_scratch_, rescored_rows, weights_.head_copy};
    if (rescore.copy == nullptr) {
      if (first_ < allowed) pass_.Add(Gemm(first_, allowed, whole - first_));
    } else {
      CHECK(scanned == first_);
      if (scanned < whole) pass_.Add(rescore.Scan());
      if (whole < allowed) pass_.Add(Gemm(whole, allowed, 0));
    }
    // Before the rescoring, whose threshold must come from tokens that the mask allows.
    if (inputs_.masks != nullptr) {
      pass_.Add(MaskOp{allowed - first_, model_.vocabulary, head_.logits_,
                       inputs_.row_masks + first_, inputs_.masks});
    }
    if (scanned < whole) pass_.Add(rescore);
    if (allowed < end_) {
      const int in_earlier_slices =
          allowed - inputs_.mode_starts[static_cast<int>(HeadMode::kAllowedCoarse)];
      pass_.Add(ChosenRowsOp{Gemm(allowed, end_, StartOf(HeadMode::kAllowed) - allowed),
                             inputs_.most_allowed, inputs_.allowed_starts + in_earlier_slices,
                             inputs_.allowed});
    }
    if (weights_.head_mean != nullptr) RecordMeanLogit();
    // Capping keeps the order of the logits, so the scan could come before it.
    if (model_.head.cap > 0) {
      pass_.Add(
          SoftCapOp{int64_t{end_ - first_} * model_.vocabulary, head_.logits_, model_.head.cap});
    }
  }

 private:
  int StartOf(HeadMode mode) const {
    return std::clamp(inputs_.mode_starts[static_cast<int>(mode)], first_, end_);
  }

  LinearOp FromResidual(const Projection& projection, int begin, int end) const {
    LinearOp op = pass_.LinearOf(projection, pass_.residual());
    op.tokens = end - begin;
    op.coarse_tokens = 0;
    op.input_rows = inputs_.sample_tokens + begin;
    return op;
  }

  void RecordMixer() {
    LinearOp op = FromResidual(weights_.head_mixer, first_, end_);
    op.output = head_.mixed_;
    pass_.Add(op);
  }

  // The head's matrix, for the samples in [begin, end), of which the first `coarse` read one plane.
  LinearOp Gemm(int begin, int end, int coarse) const {
    LinearOp op = FromResidual(weights_.head, begin, end);
    if (model_.head.mixer) {
      op.input = head_.mixed_ + int64_t{begin - first_} * model_.hidden_size;
      op.input_rows = nullptr;
    }
    op.output = head_.logits_ + int64_t{begin - first_} * model_.vocabulary;
    op.scale = model_.head.scale;
    op.coarse_tokens = coarse;
    return op;
  }

  // The softmax would not miss a term that all logits share, but a cap and a repetition penalty
  // depend on the logits' size.
  void RecordMeanLogit() {
    LinearOp op = Gemm(first_, end_, 0);
    op.weights = {weights_.head_mean};
    op.bias = nullptr;
    op.output = head_.mean_logits_;
    pass_.Add(op);
    pass_.Add(BiasOp{.rows = end_ - first_,
                     .vocabulary = model_.vocabulary,
                     .logits = head_.logits_,
                     .offsets = head_.mean_logits_});
  }

  const Head& head_;
  const ModelSpec& model_;
  const EndWeights& weights_;
  const StepInputs& inputs_;
  const int first_;
  const int end_;
  Pass& pass_;
};

Head::Head(const ModelSpec& model, int most_samples, int logit_rows)
    : model_(&model), most_samples_(most_samples), logit_rows_(logit_rows) {
  TakeBuffers();
}

absl::Status Head::Allocate(Backend& backend) {
  RETURN_IF_ERROR(floats_.Allocate(backend));
  RETURN_IF_ERROR(ids_.Allocate(backend));
  RETURN_IF_ERROR(logprobs_.Allocate(backend));
  TakeBuffers();
  return absl::OkStatus();
}

void Head::TakeBuffers() {
  const int64_t rows = logit_rows_;
  mixed_ = floats_.Take(model_->head.mixer ? rows * model_->hidden_size : 0);
  logits_ = floats_.Take(rows * model_->vocabulary);
  mean_logits_ = floats_.Take(rows);
  rescore_scratch_ = floats_.Take(rows * kRescoreScratch);
  alternative_ids_ = ids_.Take(rows * alternative_count());
  alternatives_ = logprobs_.Take(int64_t{most_samples_} * alternative_count());
}

// A slice of samples at a time: a whole prompt's logits would take more memory than its KV cache.
void Head::RecordSampling(const EndWeights& weights, const StepInputs& inputs,
                          const SampleBuffers& buffers, Pass& pass) const {
  CHECK(inputs.samples <= most_samples_);
  const int vocabulary = model_->vocabulary;
  for (int first = 0; first < inputs.samples; first += logit_rows_) {
    const int rows = std::min(logit_rows_, inputs.samples - first);
    Slice(*this, weights, inputs, first, first + rows, pass).Record(buffers.rescored_rows);
    if (inputs.biases != nullptr)
      pass.Add(BiasOp{rows, vocabulary, logits_, inputs.bias_starts + first, inputs.biases});
    if (inputs.wants_alternatives) {
      const int count = alternative_count();
      pass.Add(ShortlistOp{rows, vocabulary, logits_, count, alternative_ids_});
      pass.Add(LogprobsOp{rows, vocabulary, logits_, count, alternative_ids_,
                          alternatives_ + int64_t{first} * count});
    }
    pass.Add(SampleOp{.batch = inputs.batch,
                      .rows = rows,
                      .vocabulary = vocabulary,
                      .logits = logits_,
                      .row_tokens = inputs.sample_tokens + first,
                      .requests = inputs.sample_requests + first,
                      .history = buffers.history,
                      .results = buffers.results + first});
  }
}

void Head::RecordLogits(const EndWeights& weights, const int32_t* tokens, int count,
                        Pass& pass) const {
  StepInputs inputs;
  inputs.sample_tokens = tokens;
  const auto after_whole = inputs.mode_starts.begin() + static_cast<int>(HeadMode::kWhole) + 1;
  std::fill(after_whole, inputs.mode_starts.end(), count);
  Slice(*this, weights, inputs, 0, count, pass).Record(nullptr);
}

}  // namespace bitsift::model
