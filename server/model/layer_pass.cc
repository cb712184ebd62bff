#include "server/model/layer_pass.h"

#include "base/status.h"

namespace bitsift {

absl::StatusOr<LayerPass> LayerPass::Create(Backend& backend, const ModelConfig& config,
                                            const MemoryPlan& plan, const ModelOptions& options) {
  LayerPass pass(backend, config, plan.attention);
  ASSIGN_OR_RETURN(pass.residual_, backend.Allocate(plan.residual));
  ASSIGN_OR_RETURN(pass.projected_, backend.Allocate(plan.projected));
  ASSIGN_OR_RETURN(pass.attended_, backend.Allocate(plan.attended));
  ASSIGN_OR_RETURN(pass.unnormed_, backend.Allocate(plan.unnormed));
  ASSIGN_OR_RETURN(pass.routed_experts_, backend.Allocate(plan.routes));
  ASSIGN_OR_RETURN(pass.routed_weights_, backend.Allocate(plan.routes));
  RETURN_IF_ERROR(pass.UploadRopes(options, plan.limits.context));
  return pass;
}

absl::Status LayerPass::UploadRopes(const ModelOptions& options, int positions) {
  // The context as it was asked for, so that scores do not depend on how much memory is free.
  const int context = options.context > 0 ? options.context : config_->context;
  ThreadPool pool(options.threads);
  for (const Rope& rope : config_->ropes) {
    const std::vector<float> table = RopeTable(rope, context, positions, pool);
    const int64_t bytes = std::span(table).size_bytes();
    ASSIGN_OR_RETURN(ropes_.emplace_back(), backend_->Allocate(bytes));
    backend_->Upload(ropes_.back().get(), table.data(), bytes);
    RETURN_IF_ERROR(backend_->Finish());
  }
  return absl::OkStatus();
}

void LayerPass::Attend(int layer, const LayerWeights& weights, std::byte* cache,
                       const StepInputs& inputs) {
  Project(weights.qkv, inputs, {.input = residual(), .output = projected()});
  AttentionOp op{.batch = inputs.batch,
                 .shape = attention_,
                 .qkv = projected(),
                 .query_norm = weights.query_norm,
                 .key_norm = weights.key_norm,
                 .norms_span_heads = config_->family->tensors.norms_span_heads,
                 .scale = config_->AttentionScale(layer),
                 .score_cap = config_->score_cap,
                 .window = config_->windows[layer],
                 .cache = cache,
                 .output = attended()};
  if (!ropes_.empty()) {
    op.rope = As<float>(ropes_[config_->RopeIndex(layer)]);
    op.unrotated = config_->head_size - config_->ropes[config_->RopeIndex(layer)].size();
  }
  backend_->Attention(op);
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
  backend_->AddNormed({inputs.batch.tokens, config_->hidden_size, As<float>(unnormed_),
                       projection.output_norm, residual()});
}

void LayerPass::Route(const Projection& router, const StepInputs& inputs) {
  const ExpertsConfig& experts = config_->experts;
  Project(router, inputs, {.input = residual(), .output = projected()});
  backend_->Route({inputs.batch.tokens, experts.count, projected(), experts.renormalize, routes()});
}

void LayerPass::RunExperts(const LayerWeights& weights, const StepInputs& inputs) {
  Route(weights.router, inputs);
  backend_->Experts({.tokens = inputs.batch.tokens,
                     .residual = residual(),
                     .norm = weights.router.norm,
                     .routes = routes(),
                     .weights = weights.experts,
                     .activation = config_->activation,
                     .scale = config_->residual_multiplier,
                     .coarse_tokens = inputs.coarse_tokens});
}

void LayerPass::Project(const Projection& projection, const StepInputs& inputs, LinearOp op) {
  op.tokens = inputs.batch.tokens;
  op.coarse_tokens = inputs.coarse_tokens;
  op.norm = projection.norm;
  op.weights = projection.matrices;
  op.bias = projection.bias;
  backend_->Linear(op);
}

}  // namespace bitsift
