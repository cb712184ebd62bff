#include "server/model/checks/probe.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/copies.h"
#include "kernels/random.h"
#include "kernels/reference/reference.h"
#include "server/model/run/prompt_runner.h"

namespace bitsift::model {
namespace {

constexpr uint64_t kTokenSeed = 1;
constexpr uint64_t kPositionSeed = 2;

// A norm whose vectors are on the host.
struct HostNorm {
  static absl::StatusOr<HostNorm> Copy(Backend& backend, const Norm& norm, int64_t width) {
    HostNorm copy{.kind = norm.kind, .epsilon = norm.epsilon};
    ASSIGN_OR_RETURN(copy.weight, CopyToHost(backend, norm.weight, width));
    ASSIGN_OR_RETURN(copy.bias, CopyToHost(backend, norm.bias, width));
    return copy;
  }

  Norm norm() const { return {kind, epsilon, weight.data(), bias.empty() ? nullptr : bias.data()}; }

  NormKind kind;
  float epsilon;
  std::vector<float> weight;
  std::vector<float> bias;
};

std::vector<int32_t> SeededPrompt(int tokens, int vocabulary) {
  std::vector<int32_t> prompt(tokens);
  for (int i = 0; i < tokens; ++i)
    prompt[i] = static_cast<int32_t>(RandomBits(kTokenSeed, i) % vocabulary);
  return prompt;
}

// A row for each token.
std::vector<float> ScatteredRopeTable(const Rope& rope, int context, int64_t tokens) {
  std::vector<float> table(tokens * rope.size());
  for (int64_t token = 0; token < tokens; ++token) {
    const bool is_long = rope.HasLongSequences(context) && token % 2 == 0;
    const int end = rope.HasLongSequences(context) && !is_long ? rope.short_context : context;
    WriteRopeRow(is_long ? rope.long_frequencies : rope.frequencies, rope.magnitude,
                 static_cast<int64_t>(RandomBits(kPositionSeed, token) % end),
                 &table[token * rope.size()]);
  }
  return table;
}

// The operation must not have run yet. With KvSource::kCache, `owner` has the keys and values.
absl::StatusOr<AttentionSample> SampleAttention(Backend& backend, const ModelSpec& model, int layer,
                                                const AttentionOp& op,
                                                const AttentionSample* owner) {
  const AttentionShape& shape = op.shape;
  const int tokens = op.batch.tokens;
  ASSIGN_OR_RETURN(std::vector<float> given, CopyToHost(backend, op.qkv, tokens * op.row_width()));
  const auto copy_norm = [&](const Norm& norm, int64_t heads) {
    return HostNorm::Copy(backend, norm, (op.norms_span_heads ? heads : 1) * shape.head_size);
  };
  ASSIGN_OR_RETURN(const HostNorm query_norm, copy_norm(op.query_norm, shape.heads));
  ASSIGN_OR_RETURN(const HostNorm key_norm, copy_norm(op.key_norm, shape.kv_heads));
  ASSIGN_OR_RETURN(const HostNorm value_norm, copy_norm(op.value_norm, 1));
  std::vector<int32_t> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<float> rope;
  if (const std::optional<int> index = FindBlock<AttentionSpec>(model.layers[layer])->rope)
    rope = ScatteredRopeTable(model.ropes[*index], model.context, tokens);

  const AttentionOp on_host{.batch = {.positions = rows.data()},
                            .shape = shape,
                            .qkv = given.data(),
                            .source = op.source,
                            .extra_width = op.extra_width,
                            .query_norm = query_norm.norm(),
                            .key_norm = key_norm.norm(),
                            .norms_span_heads = op.norms_span_heads,
                            .value_norm = value_norm.norm(),
                            .rope = rope.empty() ? nullptr : rope.data(),
                            .unrotated = op.unrotated};
  AttentionSample sample{
      .shape = shape,
      .scale = op.scale * op.query_scaling.At(model.context - 1),
      .needs_plain_scores = op.score_cap > 0 || op.sinks != nullptr,
      .layer = StateLayerOf(model, layer),
      .borrows_keys = owner != nullptr,
      .qkv = owner != nullptr ? owner->qkv : std::vector<float>(tokens * shape.qkv_width())};
  for (int token = 0; token < tokens; ++token)
    std::ranges::copy(reference::PrepareHeads(on_host, token),
                      &sample.qkv[token * shape.qkv_width()]);
  return sample;
}

// Runs the operations, and shows `visit` what each AttentionOp gets.
absl::Status RunAndVisit(Backend& backend, const ModelSpec& model, std::span<const Op> ops,
                         const std::function<void(const AttentionSample&)>& visit) {
  std::vector<int> layers;
  std::map<int, AttentionSample> lenders;  // of the layers whose caches later ones read
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    if (FindBlock<AttentionSpec>(model.layers[layer]) != nullptr) layers.push_back(layer);
    if (StateLayerOf(model, layer) != layer) lenders[StateLayerOf(model, layer)];
  }
  auto next = layers.begin();
  for (const Op& op : ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op); attention && visit) {
      const int layer = *next++;
      const int owner = StateLayerOf(model, layer);
      ASSIGN_OR_RETURN(AttentionSample sample,
                       SampleAttention(backend, model, layer, *attention,
                                       owner != layer ? &lenders[owner] : nullptr));
      visit(sample);
      if (lenders.contains(layer)) lenders[layer] = std::move(sample);
    }
    backend.Run(op);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> FinalNorm(Backend& backend, const ModelSpec& model,
                                             const ModelWeights& weights, const float* residual,
                                             int tokens) {
  const int64_t width = model.hidden_size;
  const Projection& last = model.head.mixer ? weights.ends.head_mixer : weights.ends.head;
  ASSIGN_OR_RETURN(const HostNorm norm, HostNorm::Copy(backend, last.norm, width));
  ASSIGN_OR_RETURN(std::vector<float> states, CopyToHost(backend, residual, tokens * width));
  for (int token = 0; token < tokens; ++token)
    reference::Normalize(norm.norm(), std::span(states).subspan(token * width, width));
  return states;
}

}  // namespace

absl::StatusOr<ProbeOutputs> RunProbe(Backend& backend, const ModelSpec& model,
                                      const ModelWeights& weights, const ProbeOptions& options) {
  const int tokens = std::min(options.tokens, model.context);
  // In float32, since which narrower type the keys can take is a question for the probe.
  PromptRunner runner(backend, model, ForwardLimits::For(backend.device(), tokens, 1, tokens),
                      KvType::kF32);
  RETURN_IF_ERROR(runner.Allocate(/*threads=*/1));
  if (model.is_mtp_head()) RETURN_IF_ERROR(runner.SetHiddenStates(options.hidden_states));
  const StepInputs& inputs =
      runner.Begin(SeededPrompt(tokens, model.vocabulary), options.input_bits);
  Forward& forward = runner.forward();
  forward.RecordLayers(
      weights, inputs, model.layer_count(),
      [&](int layer, const StepInputs& /*step*/) { return runner.StateOf(layer); });
  if (options.wants_logits)
    forward.head().RecordLogits(weights.ends, inputs.sample_tokens, tokens, forward.pass());

  RETURN_IF_ERROR(RunAndVisit(backend, model, forward.pass().ops(), options.visit_layer));

  ProbeOutputs outputs;
  ASSIGN_OR_RETURN(outputs.normed,
                   FinalNorm(backend, model, weights, forward.pass().residual(), tokens));
  if (!options.wants_logits) return outputs;
  ASSIGN_OR_RETURN(outputs.logits, CopyToHost(backend, forward.head().logits(),
                                              int64_t{tokens} * model.vocabulary));
  return outputs;
}

}  // namespace bitsift::model
