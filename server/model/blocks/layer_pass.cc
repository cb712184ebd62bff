#include "server/model/blocks/layer_pass.h"

#include "base/status.h"
#include "kernels/copies.h"

namespace bitsift {

absl::StatusOr<LayerPass> LayerPass::Create(Backend& backend, const ModelConfig& config,
                                            const MemoryPlan& plan, const ModelOptions& options) {
  LayerPass pass(backend, config);
  pass.input_bits_ = plan.input_bits;
  ASSIGN_OR_RETURN(pass.residual_, backend.Allocate(plan.residual));
  ASSIGN_OR_RETURN(pass.projected_, backend.Allocate(plan.projected));
  ASSIGN_OR_RETURN(pass.attended_, backend.Allocate(plan.attended));
  ASSIGN_OR_RETURN(pass.unnormed_, backend.Allocate(plan.unnormed));
  ASSIGN_OR_RETURN(pass.routed_experts_, backend.Allocate(plan.routes));
  ASSIGN_OR_RETURN(pass.routed_weights_, backend.Allocate(plan.routes));
  ASSIGN_OR_RETURN(pass.zeros_, CopyToDevice(backend, std::vector<int32_t>(plan.limits.tokens)));
  RETURN_IF_ERROR(pass.UploadRopes(plan.limits.context, options.threads));
  return pass;
}

absl::Status LayerPass::UploadRopes(int context, int threads) {
  ThreadPool pool(threads);
  for (const Rope& rope : config_->ropes) {
    const auto upload = [&](const std::vector<float>& frequencies, int positions) {
      return CopyToDevice(*backend_, RopeTable(frequencies, rope.magnitude, positions, pool));
    };
    RopeTables& tables = ropes_.emplace_back();
    if (rope.HasLongSequences(context)) {
      ASSIGN_OR_RETURN(tables.usual, upload(rope.long_frequencies, context));
      ASSIGN_OR_RETURN(tables.for_short_runs, upload(rope.frequencies, rope.short_context));
    } else {
      ASSIGN_OR_RETURN(tables.usual, upload(rope.frequencies, context));
    }
  }
  return absl::OkStatus();
}

void LayerPass::Embed(const ModelWeights& weights, const StepInputs& inputs) {
  Run(GatherRowsOp{.table = weights.embedding,
                   .count = inputs.batch.tokens,
                   .indexes = inputs.tokens,
                   .output = residual(),
                   .scale = config_->embedding_multiplier,
                   .coarse_count = inputs.coarse_tokens});
  const auto add = [&](const Weights* table, const int32_t* indexes, float scale) {
    if (table == nullptr) return;
    Run(GatherRowsOp{.table = table,
                     .count = inputs.batch.tokens,
                     .indexes = indexes,
                     .accumulate = true,
                     .output = residual(),
                     .scale = scale});
  };
  add(weights.embedding_mean, As<int32_t>(zeros_), config_->embedding_multiplier);
  add(weights.positions, inputs.batch.positions, 1);
}

void LayerPass::Attend(int layer, const LayerWeights& weights, const LayerCache& cache,
                       const StepInputs& inputs) {
  ProjectQkv(weights, inputs);
  Run(AttentionOf(layer, weights, cache, inputs));
}

void LayerPass::ProjectQkv(const LayerWeights& weights, const StepInputs& inputs) {
  Project(weights.qkv, inputs, {.input = residual(), .output = projected()});
}

AttentionOp LayerPass::AttentionOf(int layer, const LayerWeights& weights, const LayerCache& cache,
                                   const StepInputs& inputs) const {
  AttentionOp op{.batch = inputs.BatchOf(0),
                 .shape = {config_->heads, config_->kv_heads, config_->head_size, cache.type},
                 .qkv = projected(),
                 .query_norm = weights.query_norm,
                 .key_norm = weights.key_norm,
                 .norms_span_heads = config_->family->tensors.norms_span_heads,
                 .scale = config_->AttentionScale(layer),
                 .score_cap = config_->score_cap,
                 .window = config_->windows[layer],
                 .smoothing = cache.smoothing,
                 .cache = cache.pages,
                 .output = attended()};
  if (!ropes_.empty()) {
    const RopeTables& tables = ropes_[config_->RopeIndex(layer)];
    op.rope = As<float>(tables.usual);
    if (inputs.short_tokens != nullptr) op.short_rope = As<float>(tables.for_short_runs);
    op.short_tokens = inputs.short_tokens;
    op.unrotated = config_->head_size - config_->ropes[config_->RopeIndex(layer)].size();
  }
  return op;
}

void LayerPass::Finish(const LayerWeights& weights, const StepInputs& inputs) {
  if (!config_->parallel_residual) AddToResidual(weights.attention_output, attended(), inputs);
  if (!weights.router.matrices.empty()) return RunExperts(weights, inputs);
  Expand(weights.mlp_input, inputs);
  if (config_->parallel_residual) AddToResidual(weights.attention_output, attended(), inputs);
  AddToResidual(weights.mlp_output, projected(), inputs);
}

void LayerPass::Expand(const Projection& mlp_input, const StepInputs& inputs) {
  Project(mlp_input, inputs,
          {.input = residual(),
           .activation = config_->activation,
           .gated = mlp_input.matrices.size() == 2,
           .output = projected()});
}

void LayerPass::AddToResidual(const Projection& projection, const float* input,
                              const StepInputs& inputs) {
  const bool normed = projection.output_norm.kind != NormKind::kNone;
  Project(projection, inputs,
          {.input = input,
           .accumulate = !normed,
           .output = normed ? As<float>(unnormed_) : residual(),
           .scale = config_->residual_multiplier});
  if (!normed) return;
  Run(AddNormedOp{inputs.batch.tokens, config_->hidden_size, As<float>(unnormed_),
                  projection.output_norm, residual()});
}

void LayerPass::Route(const Projection& router, const StepInputs& inputs) {
  const ExpertsConfig& experts = config_->experts;
  Project(router, inputs, {.input = residual(), .output = projected()});
  Run(RouteOp{inputs.batch.tokens, experts.count, projected(), experts.renormalize, routes()});
}

void LayerPass::RunExperts(const LayerWeights& weights, const StepInputs& inputs) {
  Route(weights.router, inputs);
  Run(ExpertsOp{.tokens = inputs.batch.tokens,
                .residual = residual(),
                .norm = weights.router.norm,
                .routes = routes(),
                .weights = weights.experts,
                .activation = config_->activation,
                .scale = config_->residual_multiplier,
                .coarse_tokens = inputs.coarse_tokens,
                .input_bits = input_bits_});
}

void LayerPass::Project(const Projection& projection, const StepInputs& inputs, LinearOp op) {
  op.tokens = inputs.batch.tokens;
  op.coarse_tokens = inputs.coarse_tokens;
  op.input_bits = input_bits_;
  op.norm = projection.norm;
  op.weights = projection.matrices;
  op.bias = projection.bias;
  Run(op);
}

}  // namespace bitsift
