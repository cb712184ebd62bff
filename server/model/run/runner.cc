#include "server/model/run/runner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/copies.h"
#include "kernels/quant/float_formats.h"
#include "kernels/quant/scale_layout.h"
#include "server/model/heads/head_copy.h"

namespace bitsift::model {
namespace {

// A step's results follow a running count of the rows that the head has rescored, so that one copy
// brings both to the host.
uint32_t* RescoredRowsIn(const Buffer& samples) { return As<uint32_t>(samples); }
SampleResult* ResultsIn(const Buffer& samples) { return As<SampleResult>(samples) + 1; }

ModelInfo DescribeWeights(const WeightSource& source) {
  ModelInfo info{.architecture = std::string(source.model().architecture),
                 .trained_context = source.model().context,
                 .notes = source.notes()};
  std::map<std::string, int64_t> format_bytes;
  for (const TensorSpec& spec : source.tensors()) {
    const TensorSummary tensor = source.Summarize(spec);
    info.parameters += tensor.parameters;
    info.weight_bytes += tensor.bytes;
    if (spec.role == TensorRole::kLayerMatrix || spec.role == TensorRole::kExpertMatrix)
      format_bytes[tensor.imported ? tensor.stored : tensor.format] += tensor.bytes;
    if (spec.role == TensorRole::kPerLayerTable) info.table_bytes += tensor.bytes;
    if (spec.role == TensorRole::kExpertMatrix) info.expert_bytes += tensor.bytes;
  }
  std::multimap<int64_t, std::string, std::greater<>> formats;
  for (const auto& [format, bytes] : format_bytes) formats.emplace(bytes, format);
  for (const auto& [bytes, format] : formats)
    info.format += (info.format.empty() ? "" : ", ") + format;
  for (const MixtureSpec* mixture : BlocksOf<MixtureSpec>(source.model()))
    info.experts += mixture->experts;
  return info;
}

// That of the first layer's first matrix stands for all.
Codec LayerCodec(const WeightSource& source) {
  const auto first = std::ranges::find_if(source.tensors(), [](const TensorSpec& spec) {
    return spec.role == TensorRole::kLayerMatrix;
  });
  return PackedFormat(source.FormatOf(*first)).codec;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ModelRunner>> ModelRunner::Load(const WeightSource& source,
                                                               std::shared_ptr<Backend> backend,
                                                               const ModelOptions& options) {
  std::unique_ptr<ModelRunner> model(new ModelRunner(source, std::move(backend), options));
  Backend& device = *model->backend_;
  GpuBackend* const gpu = AsGpu(device);
  if (gpu != nullptr) gpu->SetChecks({.packing = options.self_check});
  const ModelSpec& spec = model->spec_;
  model->info_ = DescribeWeights(source);
  ASSIGN_OR_RETURN(const MemoryBudget budget, MemoryBudget::Measure(model->info_, options, device));
  // A model that cannot fit fails here, before any weight is read.
  RETURN_IF_ERROR(
      PlanMemory(spec, budget, Precisions::AsAsked(spec, options), options, device).status());
  ASSIGN_OR_RETURN(model->weights_, LoadWeights(source, options, device));
  ASSIGN_OR_RETURN(const Precisions precisions, model->Probe(source, options));
  const absl::StatusOr<MemoryPlan> plan = PlanMemory(spec, budget, precisions, options, device);
  // The first plan fitted, so only a format that the probe has widened can make this one fail.
  if (!plan.ok()) return WithContext(plan.status(), absl::StrJoin(precisions.notes, "; "));
  model->plan_ = *plan;
  model->info_.device_bytes = budget.weight_bytes();
  RETURN_IF_ERROR(model->AddHeadCopy(source, budget, precisions, options));
  model->plan_.limits.codec = LayerCodec(source);
  model->Describe(precisions, options);
  RETURN_IF_ERROR(model->AllocateBuffers(precisions, options));
  RETURN_IF_ERROR(device.Finish());
  return model;
}

// A GPU's fast paths are not proved yet, so the probe does without them, and checks each
// kind of operation that it does use.
absl::StatusOr<Precisions> ModelRunner::Probe(const WeightSource& source,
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

// The copy only saves time, so it gives way to anything else that the plan has room for.
absl::Status ModelRunner::AddHeadCopy(const WeightSource& source, const MemoryBudget& budget,
                                      const Precisions& precisions, const ModelOptions& options) {
  const int64_t bytes = HeadCopyBytes(source);
  if (bytes == 0 || !MayScan(options)) return absl::OkStatus();
  const absl::StatusOr<MemoryPlan> plan =
      PlanMemory(spec_, budget.WithMoreWeights(bytes), precisions, options, *backend_);
  if (!plan.ok() || plan->limits.context < plan_.limits.context ||
      (options.sharing.may_be_replaced && plan_.fits_replacement && !plan->fits_replacement)) {
    info_.notes.push_back(absl::StrFormat(
        "decoding reads the whole head, as its 4-bit copy would need %d MiB more (see --context)",
        MiB(bytes)));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(weights_.matrices.emplace_back(),
                   LoadHeadCopy(source, *backend_, options.threads));
  weights_.model.ends.head_copy = weights_.matrices.back().get();
  plan_ = *plan;
  reads_.ScanCopy(bytes);
  info_.weight_bytes += bytes;
  info_.device_bytes += bytes;
  return absl::OkStatus();
}

void ModelRunner::Describe(const Precisions& precisions, const ModelOptions& options) {
  info_.device = backend_->device();
  info_.kv_cache_bytes = plan_.cache_bytes;
  info_.scratch_bytes = plan_.scratch_bytes;
  info_.device_bytes += plan_.scratch_bytes + plan_.cache_bytes;
  info_.cached_experts = weights_.cached_experts;
  info_.selective_head = MayScan(options) && Head::CanScan(weights_.model.ends);
  info_.notes.insert(info_.notes.end(), precisions.notes.begin(), precisions.notes.end());
  if (const int state_pages = RecurrentPages(limits().groups); state_pages > 0) {
    info_.notes.push_back(
        absl::StrFormat("each sequence and snapshot has a recurrent state of %.3g MiB, and the KV "
                        "cache has room for %d",
                        static_cast<double>(state_pages * plan_.state.page_bytes) / (1 << 20),
                        limits().pages / state_pages));
  }
  if (options.sharing.may_be_replaced && !plan_.fits_replacement) {
    info_.notes.emplace_back(
        "a replacement of this size would not fit beside it (see --kv-cache-mb and --context)");
  }
}

void ModelRunner::NotePassed(const SelfCheckReport& report) {
  info_.self_check_time = report.time;
  info_.graphs = report.graphs;
  info_.timed_cases = report.timed_cases;
  info_.notes.insert(info_.notes.end(), report.notes.begin(), report.notes.end());
  info_.device = backend_->device();
  decoded_bytes_ = 0;
}

int ModelRunner::varied_layers() const {
  const auto same_kinds = [](const LayerSpec& a, const LayerSpec& b) {
    return std::ranges::equal(a.blocks, b.blocks, {}, &BlockSpec::index, &BlockSpec::index);
  };
  int last_new = 0;
  for (int layer = 1; layer < layers(); ++layer) {
    const auto is_alike = [&](const LayerSpec& other) {
      return same_kinds(other, spec_.layers[layer]);
    };
    if (std::ranges::none_of(std::span(spec_.layers).first(layer), is_alike)) last_new = layer;
  }
  return std::min(last_new + 2, layers());
}

ModelRunner::~ModelRunner() { backend_->Finish().IgnoreError(); }

absl::Status ModelRunner::AllocateBuffers(const Precisions& precisions,
                                          const ModelOptions& options) {
  if (!precisions.head_bias.empty()) {
    ASSIGN_OR_RETURN(head_bias_, CopyToDevice(*backend_, precisions.head_bias));
    weights_.model.ends.head.bias = As<float>(head_bias_);
  }
  input_bits_ = precisions.input_bits;
  RETURN_IF_ERROR(forward_.emplace(spec_, plan_.forward).Allocate(*backend_, options.threads));
  if (info_.selective_head) scan_policy_.emplace(spec_.vocabulary, reads_.scanned_share());
  stager_.emplace(limits().groups, scan_policy_ ? &*scan_policy_ : nullptr,
                  precisions.coarse_head && weights_.model.ends.head_copy == nullptr,
                  forward_->CanNarrow());
  input_bytes_ = MaxStepInputBytes(limits());
  const int64_t sample_bytes = SampleBytes(limits());
  ASSIGN_OR_RETURN(inputs_, backend_->Allocate(input_bytes_));
  ASSIGN_OR_RETURN(samples_, CopyToDevice(*backend_, std::vector<std::byte>(sample_bytes)));
  ASSIGN_OR_RETURN(history_, backend_->Allocate(kHistoryPageBytes *
                                                (limits().history_pages + plan_.padding_pages)));
  ASSIGN_OR_RETURN(cache_,
                   KvCache::Create(*backend_, plan_.state, limits().pages + plan_.padding_pages,
                                   precisions.kv_formats));
  for (Step& step : steps_) {
    ASSIGN_OR_RETURN(step.staged_inputs, backend_->AllocateStaging(input_bytes_));
    ASSIGN_OR_RETURN(step.downloaded_samples, backend_->AllocateStaging(sample_bytes));
    ASSIGN_OR_RETURN(step.downloaded_alternatives,
                     backend_->AllocateStaging(forward_->head().AlternativeBytes(limits().tokens)));
  }
  return absl::OkStatus();
}

StepInputs ModelRunner::Stage(const StepPlan& plan, bool as_graph) {
  const Step& previous = StepNumber(submitted_ + kMaxStepsInFlight - 1);
  Step& step = StepNumber(submitted_);
  if (as_graph) PadToBucket(plan, limits(), padded_);
  StepInputs inputs = stager_->Stage(as_graph ? padded_ : plan, previous.rows, step.rows,
                                     {step.staged_inputs.get(), input_bytes_}, inputs_.get());
  step.rows.resize(plan.samples.size());
  if (as_graph) WidenToBucket(limits(), inputs.batch);
  return inputs;
}

ModelRunner::StepOps ModelRunner::Record(const StepInputs& inputs, int layers, bool as_graph) {
  Pass& pass = forward_->Begin(inputs, input_bits_);
  pass.Add(RecordTokensOp{inputs.batch, inputs.tokens, ResultsIn(samples_), As<int32_t>(history_)});
  const StepInputs left = forward_->RecordLayers(
      weights_.model, inputs, layers,
      [&](int layer, const StepInputs& step) { return cache_.ViewOf(layer, step); });
  // A step that samples nothing is only there to fill the cache.
  if (inputs.samples == 0 && layers == spec_.layer_count()) return {.rest = pass.state_ops()};

  size_t in_graph = as_graph ? pass.ops().size() : 0;
  forward_->head().RecordSampling(
      weights_.model.ends, left,
      {As<int32_t>(history_), ResultsIn(samples_), RescoredRowsIn(samples_)}, pass);
  if (as_graph && GraphIncludesHead(inputs)) in_graph = pass.ops().size();
  return {pass.ops().first(in_graph), pass.ops().subspan(in_graph)};
}

void ModelRunner::SubmitLayers(const StepPlan& plan, int layers) {
  DCHECK(submitted_ - collected_ < kMaxStepsInFlight);
  const auto watched = hang_watch_.WatchCall();
  const bool as_graph =
      limits().asynchronous && layers == spec_.layer_count() && CanBeGraph(plan, limits());
  const StepInputs inputs = Stage(plan, as_graph);
  Step& step = StepNumber(submitted_++);
  decoded_bytes_ += reads_.OfStep(inputs, static_cast<int>(plan.tokens.size()));
  backend_->Upload(inputs_.get(), step.staged_inputs.get(), inputs.bytes);

  const StepOps ops = Record(inputs, layers, as_graph);
  if (as_graph) backend_->Replay(ops.graph);
  backend_->RunAll(ops.rest);
  backend_->Download(step.downloaded_samples.get(), samples_.get(),
                     (1 + inputs.samples) * sizeof(SampleResult));
  step.scan = inputs.scan;
  step.is_check = plan.always_scans;
  step.results.Reset(plan);
  if (inputs.wants_alternatives) {
    const Head& head = forward_->head();
    backend_->Download(step.downloaded_alternatives.get(), head.alternatives(),
                       head.AlternativeBytes(inputs.samples));
  }
  step.done = backend_->Mark();
}

bool ModelRunner::CaptureStep(const StepPlan& plan) {
  const auto watched = hang_watch_.WatchCall();
  return AsGpu(*backend_)->Capture(Record(Stage(plan, true), spec_.layer_count(), true).graph);
}

absl::StatusOr<CheckableModel::Outcome> ModelRunner::RunStep(const StepPlan& plan, int layers) {
  SubmitLayers(plan, layers);
  RETURN_IF_ERROR(Collect().status());
  const std::span<const SampleResult> samples = StepNumber(collected_ - 1).results.samples();
  ASSIGN_OR_RETURN(std::vector<float> residual,
                   CopyToHost(*backend_, forward_->pass().residual(),
                              std::ssize(plan.tokens) * spec_.hidden_size));
  return Outcome{std::move(residual), {samples.begin(), samples.end()}};
}

absl::StatusOr<std::span<const RunResult>> ModelRunner::Collect() {
  const auto watched = hang_watch_.WatchCall();
  DCHECK(collected_ < submitted_);
  Step& step = StepNumber(collected_++);
  RETURN_IF_ERROR(backend_->Wait(step.done));
  const uint32_t total = *RescoredRowsIn(step.downloaded_samples);
  const uint32_t rescored = total - std::exchange(rescored_rows_, total);
  decoded_bytes_ += reads_.OfRescoring(rescored);
  if (scan_policy_ && step.scan.samples > 0 && !step.is_check)
    scan_policy_->Record(step.scan, rescored);
  for (size_t i = 0; i < step.rows.size(); ++i)
    step.results.samples()[i] = ResultsIn(step.downloaded_samples)[step.rows[i]];
  const std::span<Alternatives> alternatives = step.results.alternatives();
  const int64_t count = forward_->head().alternative_count();
  for (size_t i = 0; i < alternatives.size(); ++i) {
    alternatives[i].fill({.logprob = -kInfinity});
    std::copy_n(As<TokenLogprob>(step.downloaded_alternatives) + step.rows[i] * count, count,
                alternatives[i].begin());
  }
  return step.results.runs();
}

absl::Status ModelRunner::ReadLogits(std::span<float> logits) {
  backend_->Download(logits.data(), forward_->head().logits(), logits.size_bytes());
  return backend_->Finish();
}

}  // namespace bitsift::model
