#include "server/model/load/memory_plan.h"

#include <algorithm>
#include <deque>

#include "base/status.h"
#include "server/model/checks/precisions.h"
#include "server/model/run/decode_buckets.h"
#include "server/model/run/step_inputs.h"

namespace bitsift::model {
namespace {

constexpr int kMaxStepTokens = 1 << 14;

// Enough to use the device well, and few enough that a long prompt stalls no other stream.
constexpr int kHostStepTokens = 192;
constexpr int kGpuStepTokens = 2048;

// A wider step is bound by arithmetic, where a draft costs what it could save.
constexpr int kMostDrafts = kMostVerifiedTokens;
constexpr int kLongestHostDraft = 31;

absl::Status CheckOptions(const ModelSpec& model, const ModelOptions& options) {
  if (options.context < 0 || options.context > model.context) {
    return Invalid("the context must be from 1 to the model's own %d tokens, but is %d",
                   model.context, options.context);
  }
  if (options.max_batch < 1 || options.max_batch > ModelOptions::kMaxBatch) {
    return Invalid("a batch must have from 1 to %d sequences, but has %d", ModelOptions::kMaxBatch,
                   options.max_batch);
  }
  if (options.step_tokens < 0 || options.step_tokens > kMaxStepTokens) {
    return Invalid("a step must have from 1 to %d tokens, but has %d", kMaxStepTokens,
                   options.step_tokens);
  }
  return absl::OkStatus();
}

// What a GPU's driver takes for itself after the plan is made: the code of the kernels, cuBLASLt's
// among them, and the graphs. It publishes no sizes, so these are generous guesses. The
// self-check's own arrays come and go within the first.
int64_t DriverCodeBytes(int64_t device_bytes) {
  return std::min<int64_t>(256 << 20, device_bytes / 32);
}

int64_t DriverGraphBytes(const ModelSpec& model, const StepLimits& limits) {
  constexpr int64_t kNodeBytes = 4 << 10;
  constexpr int64_t kLayerNodes = 12;
  return kNodeBytes * kLayerNodes * (model.layer_count() + 1) * MostGraphs(limits);
}

// The largest number up to `most` that `fits`, or 0. All smaller ones should fit too.
int64_t LargestThatFits(int64_t most, absl::FunctionRef<bool(int64_t)> fits) {
  int64_t found = 0;
  while (found < most) {
    const int64_t middle = most - (most - found) / 2;
    if (fits(middle)) {
      found = middle;
    } else {
      most = middle - 1;
    }
  }
  return found;
}

// One runner's part of the plan.
class RunnerPlanner {
 public:
  RunnerPlanner(ModelToPlan model, const ModelOptions& options, const Backend& backend)
      : model_(model.spec), precisions_(model.precisions), backend_(backend) {
    const bool on_host = backend.device().shares_host_memory;
    StepLimits& limits = plan_.limits;
    const int default_tokens = on_host ? kHostStepTokens : kGpuStepTokens;
    limits.tokens =
        std::max(options.step_tokens > 0 ? options.step_tokens : default_tokens, options.max_batch);
    limits.sequences = options.max_batch;
    limits.vocabulary = model_.vocabulary;
    limits.asynchronous = !on_host;
    limits.reads_hidden_states = model_.is_mtp_head();
    if (options.speculation != Speculation::kOff) {
      limits.drafts = std::min(kMostDrafts, limits.tokens - 1);
      limits.longest_draft =
          std::min(on_host ? kLongestHostDraft : kLongestShortRun - 1, limits.drafts);
    }
    plan_.padding_pages = on_host ? 0 : kMostPaddingSequences;
  }

  const RunnerPlan& plan() const { return plan_; }
  const ModelSpec& model() const { return model_; }

  void KeepHiddenStates() {
    plan_.hidden_page_bytes = int64_t{sizeof(float)} * kPageTokens * model_.hidden_size;
  }

  absl::Status LayOutPool(int context) {
    // Far above any published model, and low enough that an index into the state fits an int.
    constexpr int64_t kMaxRecurrentFloats = 1 << 30;
    std::vector<LayerState> layers(model_.layer_count());
    int64_t floats = 0;
    for (const BlockState& state : DescribeState(model_)) {
      const auto* recurrent = std::get_if<RecurrentSize>(&state.shape);
      layers[state.layer] = {state.window,
                             state.PageBytes(backend_, precisions_.kv_formats[state.layer].type),
                             recurrent != nullptr ? recurrent->floats() : 0};
      floats += layers[state.layer].recurrent_floats;
    }
    if (floats > kMaxRecurrentFloats) {
      return Invalid("a sequence's recurrent state may have at most %d MiB, but has %d MiB",
                     MiB(4 * kMaxRecurrentFloats), MiB(4 * floats));
    }
    plan_.state = LayOutState(layers, OwnContext(context));
    plan_.limits.groups = plan_.state.groups;
    return absl::OkStatus();
  }

  int64_t PagesToRun(int context) const { return PagesForContext(plan_.state.groups, context); }

  int64_t CacheBytes(int64_t pages, int context) const {
    return pages * plan_.state.page_bytes + HistoryPages(pages, context) * HistoryPageBytes();
  }

  void SetPool(int64_t pages, int context) {
    StepLimits& limits = plan_.limits;
    limits.pages = static_cast<int>(pages);
    limits.context = OwnContext(context);
    limits.history_pages = static_cast<int>(HistoryPages(pages, context));
    limits.short_context = 0;
    for (const Rope& rope : model_.ropes) {
      if (rope.HasLongSequences(limits.context)) limits.short_context = rope.short_context;
    }
    plan_.forward = ForwardLimits::For(backend_.device(), limits.tokens,
                                       MostPaddedSequences(limits), limits.context);
    plan_.forward.keeps_hidden_states = plan_.hidden_page_bytes > 0;
  }

  // Besides its Forward's.
  int64_t ScratchBytes() const {
    int64_t corrections = std::ssize(precisions_.head_bias);
    for (const KvFormat& format : precisions_.kv_formats)
      corrections += std::ssize(format.means) + std::ssize(format.scales);
    const StepLimits& limits = plan_.limits;
    return MaxStepInputBytes(limits) + SampleBytes(limits) + corrections * int64_t{sizeof(float)} +
           plan_.padding_pages * (plan_.state.page_bytes + HistoryPageBytes()) +
           (limits.asynchronous ? DriverGraphBytes(model_, limits) : 0);
  }

 private:
  int OwnContext(int context) const { return std::min(context, model_.context); }
  int64_t HistoryPageBytes() const { return kHistoryPageBytes + plan_.hidden_page_bytes; }
  int64_t HistoryPages(int64_t pages, int context) const {
    return HistoryPagesFor(plan_.state.groups, pages, OwnContext(context), plan_.limits.sequences);
  }

  const ModelSpec& model_;
  const Precisions& precisions_;
  const Backend& backend_;
  RunnerPlan plan_;
};

// Here `pages` and `context` are the model's, from which the drafter's follow.
class MemoryPlanner {
 public:
  MemoryPlanner(ModelToPlan model, std::optional<ModelToPlan> drafter, const MemoryBudget& budget,
                const ModelOptions& options, const Backend& backend)
      : budget_(budget),
        options_(options),
        backend_(backend),
        wanted_context_(options.context > 0 ? options.context : model.spec.context),
        model_(model, options, backend) {
    if (!drafter) return;
    drafter_.emplace(*drafter, options, backend);
    if (drafter->spec.is_mtp_head()) model_.KeepHiddenStates();
  }

  absl::StatusOr<MemoryPlan> Plan() && {
    RETURN_IF_ERROR(model_.LayOutPool(wanted_context_));
    if (drafter_) RETURN_IF_ERROR(drafter_->LayOutPool(wanted_context_));
    // Scratch memory grows with the context, so the context is first cut to what the cache could
    // hold if there were no scratch.
    const StepLimits& limits = model_.plan().limits;
    RETURN_IF_ERROR(FitCache(wanted_context_, 0));
    const int64_t scratch_bytes = ScratchBytes();
    RETURN_IF_ERROR(FitCache(limits.context, scratch_bytes));

    MemoryPlan plan = {.model = model_.plan(),
                       .scratch_bytes = scratch_bytes,
                       .cache_bytes = CacheBytes(limits.pages, limits.context),
                       .sequence_bytes = BytesOf(limits.context).least};
    if (drafter_) plan.drafter = drafter_->plan();
    plan.fits_replacement =
        budget_.FitsReplacement(scratch_bytes, plan.cache_bytes, BytesOf(limits.context));
    return plan;
  }

 private:
  // Enough for as many sequences of the model's context as the model's pages are.
  int64_t DrafterPages(int64_t pages, int context) const {
    const int64_t as_many = pages * drafter_->PagesToRun(context) / model_.PagesToRun(context);
    return std::min<int64_t>(as_many, kMaxPoolPages);
  }

  int64_t CacheBytes(int64_t pages, int context) const {
    return model_.CacheBytes(pages, context) +
           (drafter_ ? drafter_->CacheBytes(DrafterPages(pages, context), context) : 0);
  }

  ContextBytes BytesOf(int context) const {
    const std::vector<StateSpec>& groups = model_.plan().state.groups;
    // A sequence's own state, the snapshots at its branch and its prompt's end, and two of its
    // reply.
    constexpr int64_t kKeptStates = 5;
    const int64_t kept =
        int64_t{PagedGroups(groups)} * PagesFor(context) + kKeptStates * RecurrentPages(groups);
    return {.least = CacheBytes(model_.PagesToRun(context), context),
            .kept = CacheBytes(kept, context)};
  }

  bool Fits(int64_t pages, int context, int64_t bytes) const {
    // The first two keep the sum from overflowing.
    return pages <= kMaxPoolPages && pages <= bytes / model_.plan().state.page_bytes &&
           CacheBytes(pages, context) <= bytes;
  }

  // Takes the longest context, and then the most pages, that the budget leaves beside the scratch.
  absl::Status FitCache(int longest, int64_t scratch_bytes) {
    ASSIGN_OR_RETURN(const int64_t bytes,
                     budget_.CacheBytes(scratch_bytes, BytesOf(wanted_context_)));
    const auto context = static_cast<int>(LargestThatFits(
        longest, [&](int64_t length) { return Fits(model_.PagesToRun(length), length, bytes); }));
    if (context == 0 && RecurrentPages(model_.plan().state.groups) > 0) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("a sequence's recurrent state and a snapshot of it need %d MiB of KV "
                          "cache, but there are %d MiB (see --kv-cache-mb)",
                          MiB(BytesOf(1).least), bytes >> 20));
    }
    if (const int least = std::max(options_.context, 1); context < least) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("a context of %d tokens needs %d MiB of KV cache, but there are %d MiB",
                          least, MiB(BytesOf(least).least), bytes >> 20));
    }
    const int64_t pages =
        LargestThatFits(kMaxPoolPages, [&](int64_t count) { return Fits(count, context, bytes); });
    model_.SetPool(pages, context);
    if (drafter_) drafter_->SetPool(DrafterPages(pages, context), context);
    return absl::OkStatus();
  }

  // The runners share the back end's scratch memory, and its kernels.
  int64_t ScratchBytes() const {
    std::deque<Forward> forwards;  // which hold the shapes that their operations point to
    std::vector<Op> largest;
    const auto add = [&](const ModelSpec& model, const ForwardLimits& limits) -> const Forward& {
      const Forward& forward = forwards.emplace_back(model, limits);
      largest.insert(largest.end(), forward.largest_ops().begin(), forward.largest_ops().end());
      return forward;
    };
    const auto own_bytes = [&](const RunnerPlanner& runner) {
      if (const auto probe = LongProbeLimits(runner.model(), options_, backend_.device()))
        add(runner.model(), *probe);
      return add(runner.model(), runner.plan().forward).DeviceBytes() + runner.ScratchBytes();
    };
    int64_t bytes = own_bytes(model_);
    if (drafter_) bytes += own_bytes(*drafter_);
    if (!backend_.device().shares_host_memory)
      bytes += DriverCodeBytes(budget_.memory().device.total_bytes);
    return bytes + backend_.ScratchBytes(largest);
  }

  const MemoryBudget& budget_;
  const ModelOptions& options_;
  const Backend& backend_;
  const int wanted_context_;
  RunnerPlanner model_;
  std::optional<RunnerPlanner> drafter_;
};

}  // namespace

std::optional<ForwardLimits> LongProbeLimits(const ModelSpec& model, const ModelOptions& options,
                                             const DeviceInfo& device) {
  if (options.weights.random || !device.shares_host_memory) return std::nullopt;
  const int tokens = std::min(Precisions::kLongProbeTokens, model.context);
  return ForwardLimits::For(device, tokens, 1, tokens);
}

absl::StatusOr<MemoryPlan> PlanMemory(ModelToPlan model, std::optional<ModelToPlan> drafter,
                                      const MemoryBudget& budget, const ModelOptions& options,
                                      const Backend& backend) {
  RETURN_IF_ERROR(CheckOptions(model.spec, options));
  return MemoryPlanner(model, drafter, budget, options, backend).Plan();
}

}  // namespace bitsift::model
