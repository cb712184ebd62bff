#include "server/model/run/runner.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "kernels/copies.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::model {
namespace {

// A step's results follow a running count of the rows that the head has rescored, so that one copy
// brings both to the host.
uint32_t* RescoredRowsIn(const Buffer& samples) { return As<uint32_t>(samples); }
SampleResult* ResultsIn(const Buffer& samples) { return As<SampleResult>(samples) + 1; }

}  // namespace

absl::StatusOr<std::unique_ptr<ModelRunner>> ModelRunner::Create(
    LoadedModels loaded, const std::shared_ptr<Backend>& backend, const ModelOptions& options) {
  std::unique_ptr<ModelRunner> model(
      new ModelRunner(std::move(loaded.model), backend, options, nullptr));
  RETURN_IF_ERROR(model->AllocateBuffers(options.threads));
  if (loaded.drafter) {
    model->drafter_.reset(
        new ModelRunner(*std::move(loaded.drafter), backend, options, model.get()));
    RETURN_IF_ERROR(model->drafter_->AllocateBuffers(options.threads));
  }
  RETURN_IF_ERROR(backend->Finish());
  return model;
}

ModelRunner::ModelRunner(LoadedModel loaded, std::shared_ptr<Backend> backend,
                         const ModelOptions& options, ModelRunner* target)
    : backend_(std::move(backend)),
      target_(target),
      spec_(std::move(loaded.spec)),
      reads_(loaded.reads),
      hang_watch_(options.step_timeout, AsGpu(*backend_) != nullptr ? options.on_hang : nullptr),
      info_(std::move(loaded.info)),
      plan_(std::move(loaded.plan)),
      weights_(std::move(loaded.weights)),
      precisions_(std::move(loaded.precisions)) {}

void ModelRunner::NotePassed(const SelfCheckReport& report) {
  info_.self_check_time = report.time;
  info_.graphs = report.graphs;
  info_.timed_cases = report.timed_cases;
  info_.notes.insert(info_.notes.end(), report.notes.begin(), report.notes.end());
  info_.device = backend_->device();
  decoded_bytes_ = 0;
  if (target_ != nullptr) target_->info_.graphs += report.graphs;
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

absl::Status ModelRunner::AllocateBuffers(int threads) {
  if (!precisions_.head_bias.empty()) {
    ASSIGN_OR_RETURN(head_bias_, CopyToDevice(*backend_, precisions_.head_bias));
    weights_.model.ends.head.bias = As<float>(head_bias_);
  }
  RETURN_IF_ERROR(forward_.emplace(spec_, plan_.forward).Allocate(*backend_, threads));
  if (info_.selective_head) scan_policy_.emplace(spec_.vocabulary, reads_.scanned_share());
  const StagerOptions staging = {
      .coarse_head = precisions_.coarse_head && weights_.model.ends.head_copy == nullptr,
      .narrows = forward_->CanNarrow(),
      .keeps_hidden_states = keeps_hidden_states()};
  stager_.emplace(limits().groups, scan_policy_ ? &*scan_policy_ : nullptr, staging);
  input_bytes_ = MaxStepInputBytes(limits());
  const int64_t sample_bytes = SampleBytes(limits());
  ASSIGN_OR_RETURN(inputs_, backend_->Allocate(input_bytes_));
  ASSIGN_OR_RETURN(samples_, CopyToDevice(*backend_, std::vector<std::byte>(sample_bytes)));
  const int64_t history_pages = limits().history_pages + plan_.padding_pages;
  ASSIGN_OR_RETURN(history_, backend_->Allocate(history_pages * kHistoryPageBytes));
  if (keeps_hidden_states()) {
    ASSIGN_OR_RETURN(hidden_states_, backend_->Allocate(history_pages * plan_.hidden_page_bytes));
  }
  ASSIGN_OR_RETURN(cache_,
                   KvCache::Create(*backend_, plan_.state, limits().pages + plan_.padding_pages,
                                   precisions_.kv_formats));
  for (Step& step : steps_) {
    ASSIGN_OR_RETURN(step.staged_inputs, backend_->AllocateStaging(input_bytes_));
    ASSIGN_OR_RETURN(step.downloaded_samples, backend_->AllocateStaging(sample_bytes));
    ASSIGN_OR_RETURN(step.downloaded_alternatives,
                     backend_->AllocateStaging(forward_->head().AlternativeBytes(limits().tokens)));
  }
  return absl::OkStatus();
}

bool ModelRunner::HasValidHiddenSlots(const StepPlan& plan) const {
  if (!spec_.is_mtp_head()) return plan.hidden_slots.empty();
  const auto is_slot = [&](int32_t slot) {
    return slot >= 0 && slot < target_->limits().history_pages * kPageTokens;
  };
  const auto is_slot_or_none = [&](int32_t slot) { return slot == kNoRow || is_slot(slot); };
  return plan.hidden_slots.size() == plan.tokens.size() &&
         std::ranges::all_of(plan.hidden_slots, is_slot) &&
         std::ranges::all_of(plan.samples, is_slot_or_none, &StepPlan::Sample::hidden_slot);
}

StepInputs ModelRunner::Stage(const StepPlan& plan, bool as_graph) {
  const Step& previous = StepNumber(submitted_ + kMaxStepsInFlight - 1);
  Step& step = StepNumber(submitted_);
  DCHECK(HasValidHiddenSlots(plan));
  if (as_graph) PadToBucket(plan, limits(), padded_);
  StepInputs inputs = stager_->Stage(as_graph ? padded_ : plan, previous.rows, step.rows,
                                     {step.staged_inputs.get(), input_bytes_}, inputs_.get());
  inputs.hidden_states = As<float>((spec_.is_mtp_head() ? target_ : this)->hidden_states_);
  step.rows.resize(plan.samples.size());
  if (as_graph) WidenToBucket(limits(), inputs.batch);
  return inputs;
}

ModelRunner::StepOps ModelRunner::Record(const StepInputs& inputs, int layers, bool as_graph) {
  Pass& pass = forward_->Begin(inputs, precisions_.input_bits);
  pass.Add(RecordTokensOp{inputs.batch, inputs.tokens, ResultsIn(samples_), As<int32_t>(history_)});
  const StepInputs left = forward_->RecordLayers(
      weights_.model, inputs, layers,
      [&](int layer, const StepInputs& step) { return cache_.ViewOf(layer, step); });
  // A step that samples nothing is only there to fill the cache, and any hidden states.
  if (inputs.samples == 0 && layers == spec_.layer_count())
    return {.rest = keeps_hidden_states() ? pass.ops() : pass.state_ops()};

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
