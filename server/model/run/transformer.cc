#include "server/model/run/transformer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "kernels/copies.h"
#include "kernels/quant/float_formats.h"

namespace bitsift {
namespace {

// A step's results follow a running count of the rows that the head has rescored, so that one copy
// brings both to the host.
uint32_t* RescoredRowsIn(const Buffer& samples) { return As<uint32_t>(samples); }
SampleResult* ResultsIn(const Buffer& samples) { return As<SampleResult>(samples) + 1; }

ModelInfo DescribeWeights(const WeightSource& source) {
  ModelInfo info{.architecture = std::string(source.config().family->name),
                 .trained_context = source.config().context,
                 .notes = source.notes()};
  std::map<std::string, int64_t> format_bytes;
  for (const TensorSpec& spec : source.tensors()) {
    const TensorSummary tensor = source.Summarize(spec);
    info.parameters += tensor.parameters;
    info.weight_bytes += tensor.bytes;
    if (spec.role == TensorRole::kLayerMatrix || spec.role == TensorRole::kExpertMatrix)
      format_bytes[tensor.imported ? tensor.stored : tensor.format] += tensor.bytes;
    if (spec.role == TensorRole::kExpertMatrix) info.expert_bytes += tensor.bytes;
  }
  std::multimap<int64_t, std::string, std::greater<>> formats;
  for (const auto& [format, bytes] : format_bytes) formats.emplace(bytes, format);
  for (const auto& [bytes, format] : formats)
    info.format += (info.format.empty() ? "" : ", ") + format;
  const ExpertsConfig& experts = source.config().experts;
  info.experts = experts.count * std::count(experts.in_layer.begin(), experts.in_layer.end(), true);
  return info;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Transformer::Load(const WeightSource& source,
                                                         std::unique_ptr<Backend> backend,
                                                         const ModelOptions& options) {
  std::unique_ptr<Transformer> model(new Transformer(source, std::move(backend), options));
  Backend& device = *model->backend_;
  GpuBackend* const gpu = AsGpu(device);
  if (gpu != nullptr) gpu->SetChecks({.packing = options.self_check});
  const ModelConfig& config = model->config_;
  model->info_ = DescribeWeights(source);
  ASSIGN_OR_RETURN(const MemoryBudget budget, MeasureMemory(config, model->info_, options, device));
  // A model that cannot fit fails here, before any weight is read.
  RETURN_IF_ERROR(
      PlanMemory(config, budget, Precisions::AsAsked(config, options), options, device).status());
  ASSIGN_OR_RETURN(model->weights_, LoadWeights(source, options, device));
  ASSIGN_OR_RETURN(const Precisions precisions, model->Probe(source, options));
  const absl::StatusOr<MemoryPlan> plan = PlanMemory(config, budget, precisions, options, device);
  // Only what the probe has widened can have made it too large.
  if (!plan.ok()) return WithContext(plan.status(), absl::StrJoin(precisions.notes, "; "));
  model->plan_ = *plan;
  model->plan_.limits.codec = model->weights_.model.layers[0].qkv.matrices[0]->format().codec;
  model->Describe(precisions, options);
  RETURN_IF_ERROR(model->AllocateBuffers(precisions, options));
  if (gpu != nullptr && options.self_check) RETURN_IF_ERROR(model->CheckGpu(*gpu));
  return model;
}

// A GPU's fast paths are not proved yet, so the probe does without them, and checks each
// kind of operation that it does use.
absl::StatusOr<Precisions> Transformer::Probe(const WeightSource& source,
                                              const ModelOptions& options) {
  const auto watched = hang_watch_.WatchCall();
  GpuBackend* const gpu = AsGpu(*backend_);
  if (gpu == nullptr) return ChoosePrecisions(source, *backend_, weights_.model, options);
  const FastPaths paths = gpu->fast_paths();
  RETURN_IF_ERROR(gpu->Restart(FastPaths::None()));
  gpu->SetChecks({.operations = options.self_check});
  absl::StatusOr<Precisions> precisions = ChoosePrecisions(source, *gpu, weights_.model, options);
  gpu->SetChecks({});
  RETURN_IF_ERROR(WithContext(gpu->Finish(), kFailsWithoutFastPaths));
  RETURN_IF_ERROR(gpu->Restart(paths));
  return precisions;
}

void Transformer::Describe(const Precisions& precisions, const ModelOptions& options) {
  info_.device = backend_->device();
  info_.kv_cache_bytes = plan_.total_cache;
  info_.scratch_bytes = plan_.total_scratch;
  info_.device_bytes = plan_.total;
  info_.cached_experts = weights_.cached_experts;
  info_.selective_head = !options.full_head && !info_.device.forbids_rescoring &&
                         Head::CanScan(*weights_.model.head.matrices[0]);
  info_.notes.insert(info_.notes.end(), precisions.notes.begin(), precisions.notes.end());
  if (options.sharing.may_be_replaced && !plan_.twin_fits) {
    info_.notes.emplace_back(
        "a replacement of this size would not fit beside it (see --kv-cache-mb and --context)");
  }
}

absl::Status Transformer::CheckGpu(GpuBackend& gpu) {
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(const SelfCheckReport report, RunSelfCheck(*this, gpu));
  info_.self_check_time = absl::Now() - start;
  info_.graphs = report.graphs;
  info_.notes.insert(info_.notes.end(), report.notes.begin(), report.notes.end());
  info_.device = gpu.device();
  decoded_bytes_ = 0;
  return absl::OkStatus();
}

Transformer::~Transformer() { backend_->Finish().IgnoreError(); }

absl::Status Transformer::AllocateBuffers(const Precisions& precisions,
                                          const ModelOptions& options) {
  if (!precisions.head_bias.empty()) {
    ASSIGN_OR_RETURN(head_bias_, CopyToDevice(*backend_, precisions.head_bias));
    weights_.model.head.bias = As<float>(head_bias_);
  }
  ASSIGN_OR_RETURN(head_, Head::Create(*backend_, weights_.model, config_, plan_));
  ASSIGN_OR_RETURN(pass_, LayerPass::Create(*backend_, config_, plan_, options));
  stager_.emplace(limits().groups, info_.selective_head ? &scan_policy_ : nullptr,
                  precisions.coarse_head);
  ASSIGN_OR_RETURN(inputs_, backend_->Allocate(plan_.step_inputs));
  ASSIGN_OR_RETURN(samples_, CopyToDevice(*backend_, std::vector<std::byte>(plan_.samples)));
  ASSIGN_OR_RETURN(history_, backend_->Allocate(plan_.history));
  ASSIGN_OR_RETURN(cache_, KvCache::Create(*backend_, plan_, precisions.kv_formats));
  for (Step& step : steps_) {
    ASSIGN_OR_RETURN(step.staged_inputs, backend_->AllocateStaging(plan_.step_inputs));
    ASSIGN_OR_RETURN(step.downloaded_samples, backend_->AllocateStaging(plan_.samples));
    ASSIGN_OR_RETURN(step.downloaded_alternatives, backend_->AllocateStaging(plan_.alternatives));
  }
  return absl::OkStatus();
}

StepInputs Transformer::Stage(const StepPlan& plan, bool repeats) {
  const Step& previous = StepNumber(submitted_ + kMaxStepsInFlight - 1);
  Step& step = StepNumber(submitted_);
  if (repeats) PadToBucket(plan, limits(), padded_);
  StepInputs inputs = stager_->Stage(
      repeats ? padded_ : plan, previous.rows, step.rows,
      {step.staged_inputs.get(), static_cast<size_t>(plan_.step_inputs)}, inputs_.get());
  step.rows.resize(plan.samples.size());
  return inputs;
}

void Transformer::SubmitLayers(const StepPlan& plan, int layers) {
  const auto watched = hang_watch_.WatchCall();
  const bool repeats = limits().asynchronous && layers == config_.layers && IsRepeatable(plan);
  StepInputs inputs = Stage(plan, repeats);
  Step& step = StepNumber(submitted_++);
  decoded_bytes_ += reads_.OfStep(inputs, static_cast<int>(plan.tokens.size()));
  backend_->Upload(inputs_.get(), step.staged_inputs.get(), inputs.bytes);

  if (repeats) {
    const StepKey key = PrepareRepeat(inputs);
    backend_->Replay(Record(inputs, key.includes_head));
    if (!key.includes_head) Sample(inputs);
  } else {
    backend_->Run(RecordTokensOf(inputs));
    Forward(inputs, layers, true);
  }
  backend_->Download(step.downloaded_samples.get(), samples_.get(),
                     (1 + inputs.samples) * sizeof(SampleResult));
  step.scan = inputs.scan;
  step.is_check = plan.always_scans;
  step.results.Reset(plan);
  if (inputs.wants_alternatives) {
    backend_->Download(step.downloaded_alternatives.get(), head_->alternatives(),
                       sizeof(TokenLogprob) * inputs.samples * head_->alternative_count());
  }
  step.done = backend_->Mark();
}

bool Transformer::CaptureStep(const StepPlan& plan) {
  const auto watched = hang_watch_.WatchCall();
  StepInputs inputs = Stage(plan, true);
  const StepKey key = PrepareRepeat(inputs);
  return AsGpu(*backend_)->Capture(Record(inputs, key.includes_head));
}

std::span<const Op> Transformer::Record(const StepInputs& inputs, bool with_head) {
  recorded_.assign(1, RecordTokensOf(inputs));
  pass_->RecordInto(&recorded_);
  head_->RecordInto(&recorded_);
  Forward(inputs, config_.layers, with_head);
  pass_->RecordInto(nullptr);
  head_->RecordInto(nullptr);
  return recorded_;
}

RecordTokensOp Transformer::RecordTokensOf(const StepInputs& inputs) const {
  return {inputs.batch, inputs.tokens, ResultsIn(samples_), As<int32_t>(history_)};
}

absl::StatusOr<CheckableModel::Outcome> Transformer::RunStep(const StepPlan& plan, int layers) {
  SubmitLayers(plan, layers);
  RETURN_IF_ERROR(Collect().status());
  const std::span<const SampleResult> samples = StepNumber(collected_ - 1).results.samples();
  Outcome outcome{std::vector<float>(plan.tokens.size() * config_.hidden_size),
                  {samples.begin(), samples.end()}};
  backend_->Download(outcome.residual.data(), pass_->residual(),
                     std::span(outcome.residual).size_bytes());
  RETURN_IF_ERROR(backend_->Finish());
  return outcome;
}

StepKey Transformer::PrepareRepeat(StepInputs& inputs) const {
  inputs.batch.longest_context = limits().context;
  return StepKey(inputs);
}

void Transformer::Forward(const StepInputs& inputs, int layers, bool with_head) {
  pass_->Embed(weights_.model, inputs);
  for (int layer = 0; layer < layers; ++layer) {
    const LayerWeights& weights = weights_.model.layers[layer];
    pass_->Attend(layer, weights, cache_.layer(layer), inputs);
    // A step that samples nothing is only there to fill the cache.
    if (inputs.samples > 0 || layer + 1 < config_.layers) pass_->Finish(weights, inputs);
  }
  if (with_head) Sample(inputs);
}

void Transformer::Sample(const StepInputs& inputs) {
  head_->Sample(inputs, pass_->residual(), As<int32_t>(history_), ResultsIn(samples_),
                RescoredRowsIn(samples_));
}

absl::StatusOr<std::span<const RunResult>> Transformer::Collect() {
  const auto watched = hang_watch_.WatchCall();
  Step& step = StepNumber(collected_++);
  RETURN_IF_ERROR(backend_->Wait(step.done));
  const uint32_t total = *RescoredRowsIn(step.downloaded_samples);
  const uint32_t rescored = total - std::exchange(rescored_rows_, total);
  decoded_bytes_ += reads_.OfRescoring(rescored);
  if (step.scan.samples > 0 && !step.is_check) scan_policy_.Record(step.scan, rescored);
  for (size_t i = 0; i < step.rows.size(); ++i)
    step.results.samples()[i] = ResultsIn(step.downloaded_samples)[step.rows[i]];
  const std::span<Alternatives> alternatives = step.results.alternatives();
  const int64_t count = head_->alternative_count();
  for (size_t i = 0; i < alternatives.size(); ++i) {
    alternatives[i].fill({.logprob = -kInfinity});
    std::copy_n(As<TokenLogprob>(step.downloaded_alternatives) + step.rows[i] * count, count,
                alternatives[i].begin());
  }
  return step.results.runs();
}

absl::Status Transformer::ReadLogits(std::span<float> logits) {
  backend_->Download(logits.data(), head_->logits(), logits.size_bytes());
  return backend_->Finish();
}

}  // namespace bitsift
