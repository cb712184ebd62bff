#include "server/model/checks/probe.h"

#include <algorithm>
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

// The operation must not have run yet.
absl::StatusOr<AttentionSample> SampleAttention(Backend& backend, const ModelSpec& model,
                                                const AttentionSpec& attention,
                                                const AttentionOp& op) {
  const AttentionShape& shape = op.shape;
  const int tokens = op.batch.tokens;
  AttentionSample sample{.shape = shape, .scale = op.scale, .capped = op.score_cap > 0};
  ASSIGN_OR_RETURN(sample.qkv, CopyToHost(backend, op.qkv, tokens * shape.qkv_width()));
  const auto copy_norm = [&](const Norm& norm, int64_t heads) {
    return HostNorm::Copy(backend, norm, (op.norms_span_heads ? heads : 1) * shape.head_size);
  };
  ASSIGN_OR_RETURN(const HostNorm query_norm, copy_norm(op.query_norm, shape.heads));
  ASSIGN_OR_RETURN(const HostNorm key_norm, copy_norm(op.key_norm, shape.kv_heads));
  std::vector<int32_t> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<float> rope;
  if (attention.rope)
    rope = ScatteredRopeTable(model.ropes[*attention.rope], model.context, tokens);

  const AttentionOp on_host{.batch = {.positions = rows.data()},
                            .shape = shape,
                            .qkv = sample.qkv.data(),
                            .query_norm = query_norm.norm(),
                            .key_norm = key_norm.norm(),
                            .norms_span_heads = op.norms_span_heads,
                            .rope = rope.empty() ? nullptr : rope.data(),
                            .unrotated = op.unrotated};
  for (int token = 0; token < tokens; ++token)
    std::ranges::copy(reference::PrepareHeads(on_host, token),
                      &sample.qkv[token * shape.qkv_width()]);
  return sample;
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
  const StepInputs& inputs =
      runner.Begin(SeededPrompt(tokens, model.vocabulary), options.input_bits);
  Forward& forward = runner.forward();
  forward.RecordLayers(weights, inputs, model.layer_count(), [&] { return runner.state(); });
  if (options.wants_logits)
    forward.head().RecordLogits(weights.ends, inputs.sample_tokens, tokens, forward.pass());

  const std::vector<const AttentionSpec*> attentions = BlocksOf<AttentionSpec>(model);
  size_t visited = 0;
  for (const Op& op : forward.pass().ops()) {
    if (const auto* attention = std::get_if<AttentionOp>(&op); attention && options.visit_layer) {
      ASSIGN_OR_RETURN(const AttentionSample sample,
                       SampleAttention(backend, model, *attentions[visited++], *attention));
      options.visit_layer(sample);
    }
    backend.Run(op);
  }

  ProbeOutputs outputs;
  ASSIGN_OR_RETURN(outputs.normed,
                   FinalNorm(backend, model, weights, forward.pass().residual(), tokens));
  if (!options.wants_logits) return outputs;
  ASSIGN_OR_RETURN(outputs.logits, CopyToHost(backend, forward.head().logits(),
                                              int64_t{tokens} * model.vocabulary));
  return outputs;
}

}  // namespace bitsift::model
