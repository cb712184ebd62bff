#include "server/model/load/loaded_model.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/quant/scale_layout.h"
#include "server/checkpoint/importers/native.h"
#include "server/model/checks/self_check.h"
#include "server/model/heads/head_copy.h"
#include "server/model/load/description.h"
#include "server/model/load/joint_plan.h"
#include "server/model/run/hang_watch.h"

namespace bitsift::model {
namespace {

// That of the first layer's first matrix stands for all.
Codec LayerCodec(const WeightSource& source) {
  const auto first = std::ranges::find_if(source.tensors(), [](const TensorSpec& spec) {
    return spec.role == TensorRole::kLayerMatrix;
  });
  return PackedFormat(source.FormatOf(*first)).codec;
}

// A model or a drafter, while it loads.
struct PendingModel {
  PendingModel(WeightSource opened, ModelOptions own_options, const char* role = "")
      : source(std::move(opened)),
        options(std::move(own_options)),
        name(role),
        loaded{.spec = source.model(),
               .info = DescribeWeights(source),
               .reads = WeightReads(source),
               .precisions = Precisions::AsAsked(source.model(), options)} {}

  ModelToPlan ToPlan() const { return {loaded.spec, loaded.precisions}; }

  WeightSource source;
  ModelOptions options;
  const char* name;  // of a drafter, for messages
  LoadedModel loaded;
};

// A drafter's experts all stay on the device.
ModelOptions DrafterOptions(ModelOptions options, const char* name) {
  if (options.draft) options.weights = options.draft->weights;
  options.expert_cache_bytes = 0;
  if (options.progress) {
    options.progress = [report = options.progress, task = absl::StrFormat("Loading %s", name)](
                           std::string_view /*task*/, int64_t done, int64_t total) {
      report(task, done, total);
    };
  }
  return options;
}

class JointLoader {
 public:
  // The options must outlive it.
  JointLoader(WeightSource source, const ModelOptions& options, Backend& backend)
      : options_(options), backend_(backend), model_(std::move(source), options) {}
  // After a failure, queued work may still use the weights.
  ~JointLoader() { backend_.Finish().IgnoreError(); }

  absl::StatusOr<LoadedModels> Load(const std::filesystem::path& path,
                                    const FreeMemory& memory) && {
    ASSIGN_OR_RETURN(const MemoryBudget budget,
                     MemoryBudget::Create(info(), options_, memory, backend_));
    planner_.emplace(model_.ToPlan(), budget, options_, backend_);
    if (options_.draft) RETURN_IF_ERROR(WithContext(OpenDraftModel(), kDraftModel));
    if (options_.speculation == Speculation::kMtp)
      RETURN_IF_ERROR(WithContext(OpenMtpHead(), "cannot speculate with an MTP head"));
    RETURN_IF_ERROR(planner_->Plan());
    RETURN_IF_ERROR(planner_->CheckRoomToLoad());

    RETURN_IF_ERROR(Verify(path, options_));
    RETURN_IF_ERROR(ReadWeights(model_));
    RETURN_IF_ERROR(Probe(model_));
    if (drafter_) RETURN_IF_ERROR(WithContext(LoadDrafter(), drafter_->name));
    // The first plan fitted, so only a format that a probe has widened can make this one fail.
    RETURN_IF_ERROR(WithContext(planner_->Plan(), absl::StrJoin(ProbeNotes(), "; ")));

    if (options_.speculation == Speculation::kAuto && !drafter_ && model_.source.stores_mtp_head())
      RETURN_IF_ERROR(AddMtpHead());
    RETURN_IF_ERROR(AddHeadCopy());
    return TakeModels();
  }

 private:
  ModelInfo& info() { return model_.loaded.info; }

  absl::Status OpenDraftModel() {
    ASSIGN_OR_RETURN(WeightSource source,
                     WeightSource::Open(options_.draft->path, options_.draft->weights));
    if (source.model().vocabulary != model_.loaded.spec.vocabulary) {
      return Invalid("its vocabulary has %d tokens, but must be the model's, which has %d",
                     source.model().vocabulary, model_.loaded.spec.vocabulary);
    }
    return SetDrafter(std::move(source), kDraftModel);
  }

  absl::Status OpenMtpHead() {
    ASSIGN_OR_RETURN(WeightSource source, model_.source.OpenMtpHead());
    return SetDrafter(std::move(source), kMtpHead);
  }

  absl::Status SetDrafter(WeightSource source, const char* name) {
    drafter_.emplace(std::move(source), DrafterOptions(options_, name), name);
    return planner_->SetDrafter(drafter_->ToPlan(), drafter_->loaded.info, name);
  }

  static absl::Status Verify(const std::filesystem::path& path, const ModelOptions& options) {
    if (options.weights.random) return absl::OkStatus();
    return checkpoint::VerifyChecksums(path, options.threads);
  }

  absl::Status ReadWeights(PendingModel& pending) {
    if (GpuBackend* const gpu = AsGpu(backend_)) gpu->SetChecks({.packing = options_.self_check});
    ASSIGN_OR_RETURN(pending.loaded.weights, LoadWeights(pending.source, pending.options, backend_,
                                                         &model_.loaded.weights.model.ends));
    return absl::OkStatus();
  }

  absl::Status LoadDrafter() {
    if (options_.draft) RETURN_IF_ERROR(Verify(options_.draft->path, drafter_->options));
    RETURN_IF_ERROR(ReadWeights(*drafter_));
    return Probe(*drafter_);
  }

  absl::Status SetPrecisions(PendingModel& pending) {
    if (const auto limits = LongProbeLimits(pending.loaded.spec, options_, backend_.device())) {
      const Forward probe(pending.loaded.spec, *limits);
      RETURN_IF_ERROR(backend_.Reserve(probe.largest_ops()).status());
    }
    std::vector<float> hidden_states;
    if (pending.loaded.spec.is_mtp_head()) {
      ASSIGN_OR_RETURN(hidden_states, SampleHiddenStates(model_.loaded.spec, backend_,
                                                         model_.loaded.weights.model));
    }
    ASSIGN_OR_RETURN(pending.loaded.precisions,
                     ChoosePrecisions(pending.source, backend_, pending.loaded.weights.model,
                                      pending.options, hidden_states));
    return absl::OkStatus();
  }

  // A GPU's fast paths are not proved yet, so the probe does without them, and checks each
  // kind of operation that it does use.
  absl::Status Probe(PendingModel& pending) {
    GpuBackend* const gpu = AsGpu(backend_);
    if (gpu == nullptr) return SetPrecisions(pending);
    HangWatch hang_watch(options_.step_timeout, options_.on_hang);
    const auto watched = hang_watch.WatchCall();
    const FastPaths paths = gpu->fast_paths();
    RETURN_IF_ERROR(gpu->Restart(FastPaths::None()));
    gpu->SetChecks({.operations = options_.self_check});
    absl::Status status = SetPrecisions(pending);
    gpu->SetChecks({});
    RETURN_IF_ERROR(WithContext(gpu->Finish(), kFailsWithoutFastPaths));
    RETURN_IF_ERROR(gpu->Restart(paths));
    return status;
  }

  // Only a failure of the device, or an abandoned load, is more than a note.
  absl::Status AddMtpHead() {
    absl::Status status = OpenMtpHead();
    if (status.ok()) status = planner_->CheckCostsNothing();
    if (status.ok()) status = ReadWeights(*drafter_);
    if (absl::IsCancelled(status)) return status;
    if (status.ok()) {
      RETURN_IF_ERROR(WithContext(Probe(*drafter_), kMtpHead));
      status = planner_->PlanAtNoCost();
    }
    if (status.ok()) return status;
    planner_->DropMtpHead(status, info().notes);
    RETURN_IF_ERROR(backend_.Finish());
    drafter_.reset();
    return absl::OkStatus();
  }

  absl::Status AddHeadCopy() {
    const int64_t bytes = planner_->AddHeadCopy(HeadCopyBytes(model_.source), info().notes);
    if (bytes == 0) return absl::OkStatus();
    DeviceWeights& weights = model_.loaded.weights;
    ASSIGN_OR_RETURN(weights.matrices.emplace_back(),
                     LoadHeadCopy(model_.source, backend_, options_.threads));
    weights.model.ends.head_copy = weights.matrices.back().get();
    model_.loaded.reads.ScanCopy(bytes);
    info().weight_bytes += bytes;
    return absl::OkStatus();
  }

  std::vector<std::string> ProbeNotes() const {
    std::vector<std::string> notes = model_.loaded.precisions.notes;
    if (!drafter_) return notes;
    for (const std::string& note : drafter_->loaded.precisions.notes)
      notes.push_back(absl::StrFormat("in %s, %s", drafter_->name, note));
    return notes;
  }

  void Describe() {
    ModelInfo& whole = info();
    whole.device = backend_.device();
    whole.device_bytes += planner_->weight_bytes();
    whole.cached_experts = model_.loaded.weights.cached_experts;
    whole.selective_head =
        planner_->MayScanHead() && Head::CanScan(model_.loaded.weights.model.ends);
    std::ranges::move(ProbeNotes(), std::back_inserter(whole.notes));
    DescribePlan(planner_->plan(), options_, whole);
    if (drafter_) DescribeDrafter(drafter_->loaded.spec, drafter_->loaded.info, whole);
  }

  LoadedModels TakeModels() {
    Describe();
    LoadedModels models = {std::move(model_.loaded)};
    models.model.plan = planner_->plan().model;
    // A drafter's runs are never coarse, so its limits need no codec, and it gets no such graphs.
    models.model.plan.limits.codec = LayerCodec(model_.source);
    if (drafter_)
      models.drafter.emplace(std::move(drafter_->loaded)).plan = *planner_->plan().drafter;
    return models;
  }

  const ModelOptions& options_;
  Backend& backend_;
  PendingModel model_;
  std::optional<PendingModel> drafter_;
  std::optional<JointPlanner> planner_;
};

}  // namespace

absl::StatusOr<LoadedModels> LoadAndPlan(const std::filesystem::path& path,
                                         const ModelOptions& options, Backend& backend) {
  if (options.draft && options.speculation != Speculation::kAuto)
    return Invalid("a draft model needs --speculate auto");
  const FreeMemory memory = FreeMemory::Measure(backend);
  ASSIGN_OR_RETURN(WeightSource source, WeightSource::Open(path, options.weights));
  return JointLoader(std::move(source), options, backend).Load(path, memory);
}

}  // namespace bitsift::model
