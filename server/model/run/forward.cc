#include "server/model/run/forward.h"

#include <algorithm>

#include "base/status.h"
#include "server/model/blocks/mtp.h"

namespace bitsift::model {
namespace {

// A step whose samples all read the head in one way, and use every operation that can follow.
StepInputs LargestSampling(const Batch& batch, HeadMode mode, int samples, int vocabulary) {
  // No recorded operation runs, so these need only be there.
  static constexpr uint32_t kSomeMask = 0;
  static constexpr LogitBias kSomeBias;
  StepInputs inputs;
  inputs.batch = batch;
  inputs.samples = samples;
  std::fill(inputs.mode_starts.begin() + static_cast<int>(mode) + 1, inputs.mode_starts.end(),
            samples);
  inputs.most_allowed = std::min(vocabulary, kMaxAllowedTokens);
  inputs.masks = &kSomeMask;
  inputs.biases = &kSomeBias;
  inputs.wants_alternatives = true;
  return inputs;
}

}  // namespace

ForwardLimits ForwardLimits::For(const DeviceInfo& device, int tokens, int sequences, int context) {
  // Enough for the head's GEMM to use the device well.
  const int logit_rows = device.shares_host_memory ? 96 : 256;
  return {tokens, sequences, context, std::min(tokens, logit_rows)};
}

Forward::Forward(const ModelSpec& model, const ForwardLimits& limits)
    : model_(model),
      stateful_layers_(DescribeState(model).back().layer + 1),
      keeps_hidden_states_(limits.keeps_hidden_states),
      pass_(model, limits.tokens, limits.context),
      head_(model, limits.tokens, limits.logit_rows) {
  RecordLargestStep(limits);
}

const Weights* Forward::ShapeOf(int64_t rows, int64_t columns, int slices) {
  return &shapes_.emplace_back(QuantFormat{Codec::kInt4Plus4, 32}, rows, columns, slices);
}

void Forward::RecordLargestStep(const ForwardLimits& limits) {
  const auto shape_of = [&](std::span<const TensorPart> parts) {
    return ShapeOf(parts[0].rows, parts[0].tensor.columns, static_cast<int>(parts.size()));
  };
  ModelWeights weights =
      AssembleWeights(model_, {shape_of, [](auto /*vectors*/) { return nullptr; }});
  // Whether the head has a mean row shows only once it is loaded.
  weights.ends.head_mean = ShapeOf(1, model_.hidden_size);

  StepInputs inputs;
  inputs.batch = {.tokens = limits.tokens,
                  .sequences = limits.sequences,
                  .longest_run = std::min(limits.tokens, limits.context),
                  .longest_context = limits.context};
  inputs.samples = limits.tokens;
  pass_.Begin({.tokens = limits.tokens});
  pass_.Add(RecordTokensOp{inputs.batch});
  RecordLayers(weights, inputs, model_.layer_count(),
               [](int /*layer*/, const StepInputs& step) { return StateView{step.batch}; });
  for (int mode = 0; mode < kHeadModes; ++mode) {
    head_.RecordSampling(weights.ends,
                         LargestSampling(inputs.batch, static_cast<HeadMode>(mode),
                                         limits.logit_rows, model_.vocabulary),
                         {}, pass_);
  }
  largest_.assign(pass_.ops().begin(), pass_.ops().end());
}

absl::Status Forward::Allocate(Backend& backend, int threads) {
  RETURN_IF_ERROR(backend.Reserve(largest_).status());
  RETURN_IF_ERROR(pass_.Allocate(backend, threads));
  return head_.Allocate(backend);
}

Pass& Forward::Begin(const StepInputs& inputs, int input_bits) {
  pass_.Begin({inputs.batch.tokens, inputs.coarse_tokens, input_bits, inputs.short_tokens});
  return pass_;
}

StepInputs Forward::RecordLayers(
    const ModelWeights& weights, StepInputs inputs, int layers,
    absl::FunctionRef<StateView(int layer, const StepInputs&)> state_of) {
  RecordEmbedding(weights.ends, inputs.tokens, inputs.batch.positions, pass_);
  const HiddenRows of_tokens = {inputs.hidden_states, inputs.token_slots};
  if (model_.is_mtp_head()) RecordJoin(weights.ends.join, of_tokens, pass_);
  for (int layer = 0; layer < layers; ++layer) {
    if (layer == stateful_layers_ && inputs.sampled) {
      inputs = inputs.Narrowed();
      pass_.Narrow(inputs.sampled->indexes, inputs.batch.tokens, inputs.coarse_tokens);
    }
    RecordLayer(model_.layers[layer], weights.layers[layer],
                state_of(StateLayerOf(model_, layer), inputs), pass_);
  }
  const Norm& final_norm = weights.ends.head.norm;
  if (keeps_hidden_states_)
    RecordHiddenStates(final_norm, nullptr, inputs.batch.tokens, of_tokens, pass_);
  if (model_.is_mtp_head() && inputs.samples > 0) {
    RecordHiddenStates(final_norm, inputs.sample_tokens, inputs.samples,
                       {inputs.hidden_states, inputs.sample_slots}, pass_);
  }
  return inputs;
}

bool Forward::CanNarrow() const {
  // The sampled tokens do not say which of LongRoPE's tables they take.
  const auto has_two_tables = [](const Rope& rope) { return !rope.long_frequencies.empty(); };
  return stateful_layers_ < model_.layer_count() && !keeps_hidden_states_ &&
         std::ranges::none_of(model_.ropes, has_two_tables);
}

}  // namespace bitsift::model
