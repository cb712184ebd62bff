#include "server/model/checks/probe.h"

#include <algorithm>
#include <numeric>

#include "kernels/copies.h"
#include "kernels/random.h"
#include "kernels/reference/reference.h"
#include "server/model/blocks/layer_pass.h"
#include "server/model/heads/head.h"
#include "server/model/run/plan_builder.h"

namespace bitsift {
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

StepPlan SeededPrompt(const StepLimits& limits, bool scored) {
  static const Steering kPlain;
  std::vector<int32_t> tokens(limits.context);
  for (int i = 0; i < limits.context; ++i)
    tokens[i] = static_cast<int32_t>(RandomBits(kTokenSeed, i) % limits.vocabulary);
  PlanBuilder builder(limits);
  builder.AddRun(0, 0, tokens);
  for (int i = 0; scored && i < limits.context; ++i) builder.AddSample(i, &kPlain, 0);
  return builder.TakePlan();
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
absl::StatusOr<AttentionSample> SampleAttention(Backend& backend, const ModelConfig& config,
                                                int layer, AttentionOp op) {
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
  if (op.rope != nullptr)
    rope = ScatteredRopeTable(config.ropes[config.RopeIndex(layer)], config.context, tokens);

  const AttentionOp on_host{.batch = {.positions = rows.data()},
                            .shape = shape,
                            .qkv = sample.qkv.data(),
                            .query_norm = query_norm.norm(),
                            .key_norm = key_norm.norm(),
                            .norms_span_heads = op.norms_span_heads,
                            .rope = rope.empty() ? nullptr : rope.data(),
                            .unrotated = op.unrotated};
  for (int token = 0; token < tokens; ++token) reference::NormAndRotate(on_host, token);
  return sample;
}

absl::StatusOr<std::vector<float>> FinalNorm(Backend& backend, const ModelConfig& config,
                                             const ModelWeights& weights, const float* residual,
                                             int tokens) {
  const int64_t width = config.hidden_size;
  const Projection& last = config.head_mixer ? weights.head_mixer : weights.head;
  ASSIGN_OR_RETURN(const HostNorm norm, HostNorm::Copy(backend, last.norm, width));
  ASSIGN_OR_RETURN(std::vector<float> states, CopyToHost(backend, residual, tokens * width));
  for (int token = 0; token < tokens; ++token)
    reference::Normalize(norm.norm(), std::span(states).subspan(token * width, width));
  return states;
}

}  // namespace

absl::StatusOr<ProbeOutputs> RunProbe(Backend& backend, const ModelConfig& config,
                                      const ModelWeights& weights, const ProbeOptions& options) {
  const int tokens = std::min(options.tokens, config.context);
  // In float32, since which narrower type the keys can take is a question for the probe.
  const ModelOptions sizes{.kv_type = KvType::kF32, .max_batch = 1, .step_tokens = tokens};
  MemoryPlan plan = PlanSteps(config, sizes, tokens, backend.device().shares_host_memory);
  plan.input_bits = options.input_bits;
  RETURN_IF_ERROR(ReserveScratch(backend, config, plan).status());
  ASSIGN_OR_RETURN(LayerPass pass, LayerPass::Create(backend, config, plan, sizes));
  // There is one step, so each layer may overwrite the pages of the one before.
  ASSIGN_OR_RETURN(const Buffer pages, backend.Allocate(CeilDiv(tokens, kPageTokens) *
                                                        backend.KvPageBytes(plan.attention)));
  ASSIGN_OR_RETURN(const Buffer staged, backend.AllocateStaging(plan.step_inputs));
  ASSIGN_OR_RETURN(const Buffer uploaded, backend.Allocate(plan.step_inputs));
  std::vector<int32_t> rows;
  const StepPlan prompt = SeededPrompt(plan.limits, options.wants_logits);
  const StepInputs inputs =
      StepStager(plan.limits.groups, nullptr)
          .Stage(prompt, {}, rows, {staged.get(), static_cast<size_t>(plan.step_inputs)},
                 uploaded.get());
  backend.Upload(uploaded.get(), staged.get(), inputs.bytes);

  pass.Embed(weights, inputs);
  for (int layer = 0; layer < config.layers; ++layer) {
    const LayerWeights& own = weights.layers[layer];
    pass.ProjectQkv(own, inputs);
    const AttentionOp op = pass.AttentionOf(layer, own, {pages.get(), KvType::kF32}, inputs);
    if (options.visit_layer) {
      ASSIGN_OR_RETURN(const AttentionSample sample, SampleAttention(backend, config, layer, op));
      options.visit_layer(sample);
    }
    backend.Run(op);
    pass.Finish(own, inputs);
  }

  ProbeOutputs outputs;
  ASSIGN_OR_RETURN(outputs.normed, FinalNorm(backend, config, weights, pass.residual(), tokens));
  if (!options.wants_logits) return outputs;
  ASSIGN_OR_RETURN(Head head, Head::Create(backend, weights, config, plan));
  ASSIGN_OR_RETURN(const Buffer samples, backend.Allocate(plan.samples));
  head.Sample(inputs, pass.residual(), nullptr, As<SampleResult>(samples), nullptr);
  ASSIGN_OR_RETURN(outputs.logits,
                   CopyToHost(backend, head.logits(), int64_t{tokens} * config.vocabulary));
  return outputs;
}

}  // namespace bitsift
