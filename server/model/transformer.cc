#include "server/model/transformer.h"

#include <algorithm>

#include "base/status.h"

namespace bitsift {
namespace {

ModelInfo DescribeWeights(const WeightSource& source) {
  ModelInfo info{.architecture = std::string(source.config().family->name),
                 .trained_context = source.config().context};
  for (const TensorSpec& spec : source.tensors()) {
    const TensorSummary tensor = source.Summarize(spec);
    info.parameters += tensor.parameters;
    info.weight_bytes += tensor.bytes;
    if (spec.role == TensorRole::kLayerMatrix) info.format = tensor.format;
  }
  return info;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Transformer::Load(const WeightSource& source,
                                                         std::unique_ptr<Backend> backend,
                                                         const ModelOptions& options) {
  std::unique_ptr<Transformer> model(new Transformer(source.config(), std::move(backend)));
  ModelInfo& info = model->info_;
  info = DescribeWeights(source);
  ASSIGN_OR_RETURN(model->plan_,
                   PlanMemory(source.config(), info.weight_bytes, options, *model->backend_));
  info.device = model->backend_->device();
  info.kv_cache_bytes = model->plan_.total_cache;
  info.scratch_bytes = model->plan_.total_scratch;
  ASSIGN_OR_RETURN(model->weights_, LoadWeights(source, model->limits().context, *model->backend_,
                                                options.threads, options.progress));
  RETURN_IF_ERROR(model->AllocateBuffers());
  return model;
}

Transformer::~Transformer() { backend_->Finish().IgnoreError(); }

absl::Status Transformer::AllocateBuffers() {
  ASSIGN_OR_RETURN(inputs_, backend_->Allocate(plan_.step_inputs));
  ASSIGN_OR_RETURN(residual_, backend_->Allocate(plan_.residual));
  ASSIGN_OR_RETURN(projected_, backend_->Allocate(plan_.projected));
  ASSIGN_OR_RETURN(attended_, backend_->Allocate(plan_.attended));
  ASSIGN_OR_RETURN(logits_, backend_->Allocate(plan_.logits));
  ASSIGN_OR_RETURN(history_, backend_->Allocate(plan_.history));
  ASSIGN_OR_RETURN(cache_, backend_->Allocate(config_.layers * plan_.layer_cache));
  for (Step& step : steps_) {
    ASSIGN_OR_RETURN(step.staged_inputs, backend_->AllocateStaging(plan_.step_inputs));
    ASSIGN_OR_RETURN(step.samples, backend_->Allocate(plan_.samples));
    ASSIGN_OR_RETURN(step.downloaded_samples, backend_->AllocateStaging(plan_.samples));
  }
  return absl::OkStatus();
}

void Transformer::Submit(const StepPlan& plan) {
  const Step& previous = StepNumber(submitted_ + kMaxStepsInFlight - 1);
  Step& step = StepNumber(submitted_++);
  const StepInputs inputs = StageInputs(plan, step.staged_inputs.get(), inputs_.get());
  backend_->Upload(inputs_.get(), step.staged_inputs.get(), inputs.bytes);

  Embed(inputs, As<SampleResult>(previous.samples));
  for (int layer = 0; layer < config_.layers; ++layer) {
    Attend(layer, inputs.batch);
    // A step that samples nothing is only there to fill the cache.
    if (inputs.samples > 0 || layer + 1 < config_.layers) FinishLayer(layer, inputs.batch.tokens);
  }
  if (inputs.samples > 0) {
    Sample(inputs, As<SampleResult>(step.samples));
    backend_->Download(step.downloaded_samples.get(), step.samples.get(),
                       inputs.samples * sizeof(SampleResult));
  }
  step.sample_count = inputs.samples;
  step.done = backend_->Mark();
}

absl::StatusOr<std::span<const SampleResult>> Transformer::Collect() {
  const Step& step = StepNumber(collected_++);
  RETURN_IF_ERROR(backend_->Wait(step.done));
  return std::span(As<const SampleResult>(step.downloaded_samples), step.sample_count);
}

absl::Status Transformer::ReadLogits(std::span<float> logits) {
  backend_->Download(logits.data(), logits_.get(), logits.size_bytes());
  return backend_->Finish();
}

void Transformer::Embed(const StepInputs& inputs, const SampleResult* previous) {
  const Batch& batch = inputs.batch;
  backend_->RecordTokens({batch, inputs.tokens, previous, As<int32_t>(history_)});
  backend_->GatherRows({.table = weights_.model.embedding,
                        .count = batch.tokens,
                        .indexes = inputs.tokens,
                        .output = As<float>(residual_)});
  if (weights_.model.positions == nullptr) return;
  backend_->GatherRows({.table = weights_.model.positions,
                        .count = batch.tokens,
                        .indexes = batch.positions,
                        .accumulate = true,
                        .output = As<float>(residual_)});
}

void Transformer::Attend(int layer, const Batch& batch) {
  const LayerWeights& weights = weights_.model.layers[layer];
  Project(weights.qkv,
          {.tokens = batch.tokens, .input = As<float>(residual_), .output = As<float>(projected_)});
  backend_->Attention({.batch = batch,
                       .shape = plan_.attention,
                       .qkv = As<float>(projected_),
                       .query_norm = weights.query_norm,
                       .key_norm = weights.key_norm,
                       .rope = weights_.rope,
                       .scale = config_.AttentionScale(layer),
                       .cache = cache_.get() + layer * plan_.layer_cache,
                       .output = As<float>(attended_)});
}

void Transformer::FinishLayer(int layer, int tokens) {
  const LayerWeights& weights = weights_.model.layers[layer];
  auto* residual = As<float>(residual_);
  auto* hidden = As<float>(projected_);
  Project(
      weights.attention_output,
      {.tokens = tokens, .input = As<float>(attended_), .accumulate = true, .output = residual});
  Project(weights.mlp_input, {.tokens = tokens,
                              .input = residual,
                              .activation = config_.activation,
                              .gated = weights.mlp_input.matrices.size() == 2,
                              .output = hidden});
  Project(weights.mlp_output,
          {.tokens = tokens, .input = hidden, .accumulate = true, .output = residual});
}

// A slice of rows at a time: a whole prompt's logits would take more memory than its KV cache.
void Transformer::Sample(const StepInputs& inputs, SampleResult* results) {
  for (int first = 0; first < inputs.samples; first += plan_.logit_rows) {
    const int rows = std::min(plan_.logit_rows, inputs.samples - first);
    Project(weights_.model.head, {.tokens = rows,
                                  .input = As<float>(residual_),
                                  .input_rows = inputs.sample_tokens + first,
                                  .output = As<float>(logits_)});
    backend_->Sample({.batch = inputs.batch,
                      .rows = rows,
                      .vocabulary = config_.vocabulary,
                      .logits = As<float>(logits_),
                      .row_tokens = inputs.sample_tokens + first,
                      .requests = inputs.sample_requests + first,
                      .history = As<int32_t>(history_),
                      .results = results + first});
  }
}

void Transformer::Project(const Projection& projection, LinearOp op) {
  op.norm = projection.norm;
  op.weights = projection.matrices;
  op.bias = projection.bias;
  backend_->Linear(op);
}

}  // namespace bitsift
