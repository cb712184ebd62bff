#include "server/model/blocks/pass.h"

#include <algorithm>

#include "kernels/copies.h"

namespace bitsift::model {

Pass::Pass(const ModelSpec& model, int most_tokens, int context)
    : model_(&model), most_tokens_(most_tokens), context_(context), ropes_(model.ropes.size()) {}

int64_t Pass::OnesCount() const { return std::max(model_->hidden_size, kMaxHeadSize); }

int64_t Pass::PerLayerFloats() const {
  return int64_t{most_tokens_} * model_->layer_count() * model_->embedding.per_layer_size;
}

int64_t Pass::DeviceBytes() const {
  int64_t words =
      most_tokens_ * (int64_t{model_->hidden_size} + 1) + PerLayerFloats() + OnesCount();
  for (const Rope& rope : model_->ropes) {
    const int short_context = rope.HasLongSequences(context_) ? rope.short_context : 0;
    words += int64_t{context_ + short_context} * rope.size();
  }
  return words * int64_t{sizeof(float)} + activations_.bytes() + indexes_.bytes();
}

absl::Status Pass::Allocate(Backend& backend, int threads) {
  ASSIGN_OR_RETURN(residual_,
                   backend.Allocate(int64_t{sizeof(float)} * most_tokens_ * model_->hidden_size));
  ASSIGN_OR_RETURN(zeros_, CopyToDevice(backend, std::vector<int32_t>(most_tokens_)));
  ASSIGN_OR_RETURN(ones_, CopyToDevice(backend, std::vector<float>(OnesCount(), 1)));
  ASSIGN_OR_RETURN(per_layer_inputs_, backend.Allocate(int64_t{sizeof(float)} * PerLayerFloats()));
  RETURN_IF_ERROR(activations_.Allocate(backend));
  RETURN_IF_ERROR(indexes_.Allocate(backend));
  ThreadPool pool(threads);
  for (size_t i = 0; i < ropes_.size(); ++i) {
    const Rope& rope = model_->ropes[i];
    const auto upload = [&](const std::vector<float>& frequencies, int positions) {
      return CopyToDevice(backend, RopeTable(frequencies, rope.magnitude, positions, pool));
    };
    if (rope.HasLongSequences(context_)) {
      ASSIGN_OR_RETURN(ropes_[i].usual, upload(rope.long_frequencies, context_));
      ASSIGN_OR_RETURN(ropes_[i].for_short_runs, upload(rope.frequencies, rope.short_context));
    } else {
      ASSIGN_OR_RETURN(ropes_[i].usual, upload(rope.frequencies, context_));
    }
  }
  return absl::OkStatus();
}

void Pass::Begin(const PassInputs& inputs) {
  CHECK(inputs.tokens <= most_tokens_);
  inputs_ = inputs;
  EndLayer();
  ops_.clear();
  state_op_count_ = 0;
}

void Pass::Narrow(const int32_t* indexes, int tokens, int coarse_tokens) {
  inputs_ = {tokens, coarse_tokens, inputs_.input_bits};
  Add(KeepRowsOp{tokens, model_->hidden_size, indexes, residual()});
  if (PerLayerFloats() > 0)
    Add(KeepRowsOp{tokens, PerLayerFloats() / most_tokens_, indexes, per_layer_inputs()});
}

void Pass::EndBlock() {
  // A deferred write has yet to read its block's temporaries.
  if (DefersWrites()) return;
  activations_.Rewind();
  indexes_.Rewind();
}

void Pass::EndLayer() {
  ops_.insert(ops_.end(), deferred_.begin(), deferred_.end());
  deferred_.clear();
  wiring_ = Wiring::kPreNorm;
  EndBlock();
}

LinearOp Pass::LinearOf(const Projection& projection, const float* input) const {
  return {.tokens = inputs_.tokens,
          .input = input,
          .norm = projection.norm,
          .weights = projection.matrices,
          .bias = projection.bias,
          .coarse_tokens = inputs_.coarse_tokens,
          .input_bits = inputs_.input_bits};
}

float* Pass::Read(const Projection& projection, Activation activation, bool gated) {
  LinearOp op = LinearOf(projection, residual());
  op.activation = activation;
  op.gated = gated;
  op.output = Temporary<float>(op.output_width());
  Add(op);
  return op.output;
}

float* Pass::Multiply(const Projection& projection, const float* input) {
  LinearOp op = LinearOf(projection, input);
  op.output = Temporary<float>(op.output_width());
  Add(op);
  return op.output;
}

void Pass::Write(const Projection& projection, const float* input) {
  tap_op_count_ = ops_.size();
  tap_ = input;
  const bool normed = projection.output_norm.kind != NormKind::kNone;
  LinearOp op = LinearOf(projection, input);
  op.accumulate = !normed;
  op.output = normed ? Temporary<float>(model_->hidden_size) : residual();
  op.scale = model_->residual_scale;
  std::vector<Op>& list = DefersWrites() ? deferred_ : ops_;
  list.emplace_back(op);
  if (!normed) return;
  list.emplace_back(AddNormedOp{inputs_.tokens, model_->hidden_size, op.output,
                                projection.output_norm, residual()});
}

void Pass::WriteLastRead(const Projection& projection) {
  auto& read = std::get<LinearOp>(ops_.back());
  read.has_transient_output = !DefersWrites();
  Write(projection, read.output);
}

void Pass::AddStateful(const Op& op) {
  Add(op);
  state_op_count_ = ops_.size();
}

void Pass::SetRope(int index, AttentionOp& op) const {
  op.rope = As<float>(ropes_[index].usual);
  if (inputs_.short_tokens != nullptr) op.short_rope = As<float>(ropes_[index].for_short_runs);
  op.short_tokens = inputs_.short_tokens;
  op.unrotated = op.shape.head_size - model_->ropes[index].size();
  op.query_scaling = model_->ropes[index].query_scaling;
}

}  // namespace bitsift::model
