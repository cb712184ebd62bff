#include "server/model/load/memory_plan.h"

#include <algorithm>

#include "base/status.h"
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
int64_t DriverBytes(const ModelSpec& model, const StepLimits& limits, int64_t device_bytes) {
  constexpr int64_t kCodeBytes = 256 << 20;
  constexpr int64_t kNodeBytes = 4 << 10;
  constexpr int64_t kLayerNodes = 12;
  return std::min(kCodeBytes, device_bytes / 32) +
         kNodeBytes * kLayerNodes * (model.layer_count() + 1) * MostGraphs(limits);
}

class MemoryPlanner {
 public:
  MemoryPlanner(const ModelSpec& model, const MemoryBudget& budget, const Precisions& precisions,
                const ModelOptions& options, const Backend& backend)
      : model_(model),
        budget_(budget),
        precisions_(precisions),
        options_(options),
        backend_(backend),
        on_host_(backend.device().shares_host_memory),
        wanted_context_(options.context > 0 ? options.context : model.context) {}

  absl::StatusOr<MemoryPlan> Plan() && {
    RETURN_IF_ERROR(LayOutPool());
    StepLimits& limits = plan_.limits;
    const int default_tokens = on_host_ ? kHostStepTokens : kGpuStepTokens;
    limits.tokens = std::max(options_.step_tokens > 0 ? options_.step_tokens : default_tokens,
                             options_.max_batch);
    limits.sequences = options_.max_batch;
    limits.vocabulary = model_.vocabulary;
    limits.asynchronous = !on_host_;
    if (options_.speculation != Speculation::kOff) {
      limits.drafts = std::min(kMostDrafts, limits.tokens - 1);
      limits.longest_draft =
          std::min(on_host_ ? kLongestHostDraft : kLongestShortRun - 1, limits.drafts);
    }
    plan_.padding_pages = on_host_ ? 0 : kMostPaddingSequences;

    // Scratch memory grows with the context, so the context is first cut to what the cache could
    // hold if there were no scratch.
    limits.context = wanted_context_;
    RETURN_IF_ERROR(FitCache());
    plan_.scratch_bytes = ScratchBytes();
    RETURN_IF_ERROR(FitCache());

    for (const Rope& rope : model_.ropes) {
      if (rope.HasLongSequences(limits.context)) limits.short_context = rope.short_context;
    }
    plan_.cache_bytes = CacheBytes(limits.pages, limits.context);
    plan_.fits_replacement =
        budget_.FitsReplacement(plan_.scratch_bytes, plan_.cache_bytes, BytesOf(limits.context));
    return std::move(plan_);
  }

 private:
  absl::Status LayOutPool() {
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
    plan_.state = LayOutState(layers, wanted_context_);
    plan_.limits.groups = plan_.state.groups;
    return absl::OkStatus();
  }

  int64_t HistoryPages(int64_t pages, int context) const {
    return HistoryPagesFor(plan_.state.groups, pages, context, options_.max_batch);
  }

  int64_t CacheBytes(int64_t pages, int context) const {
    return pages * plan_.state.page_bytes + HistoryPages(pages, context) * kHistoryPageBytes;
  }

  ContextBytes BytesOf(int context) const {
    const std::vector<StateSpec>& groups = plan_.state.groups;
    // A sequence's own state, the snapshots at its branch and its prompt's end, and two of its
    // reply.
    constexpr int64_t kKeptStates = 5;
    const int64_t kept =
        int64_t{PagedGroups(groups)} * PagesFor(context) + kKeptStates * RecurrentPages(groups);
    return {.least = CacheBytes(PagesForContext(groups, context), context),
            .kept = CacheBytes(kept, context)};
  }

  // The most pages that fit, with the history for the longest context that they can hold.
  int64_t PagesWithin(int64_t bytes) const {
    int64_t fits = 0;
    for (int64_t step = kMaxPoolPages; step > 0; step /= 2) {
      const int64_t pages = std::min<int64_t>(fits + step, kMaxPoolPages);
      if (pages > bytes / plan_.state.page_bytes) continue;
      if (CacheBytes(pages, ContextWithin(pages)) <= bytes) fits = pages;
    }
    return fits;
  }

  int ContextWithin(int64_t pages) const {
    return ContextForPages(plan_.state.groups, pages, plan_.limits.context);
  }

  // Sets the pages to what the budget leaves beside the scratch, and shortens the context to them.
  absl::Status FitCache() {
    ASSIGN_OR_RETURN(const int64_t bytes,
                     budget_.CacheBytes(plan_.scratch_bytes, BytesOf(wanted_context_)));
    const int64_t pages = PagesWithin(bytes);
    const int least = std::max(options_.context, 1);
    if (const int state_pages = RecurrentPages(plan_.state.groups);
        state_pages > 0 && ContextWithin(pages) == 0) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("a sequence's recurrent state and a snapshot of it need %d MiB of KV "
                          "cache, but there are %d MiB (see --kv-cache-mb)",
                          MiB(BytesOf(1).least), bytes >> 20));
    }
    if (ContextWithin(pages) < least) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("a context of %d tokens needs %d MiB of KV cache, but there are %d MiB",
                          least, MiB(BytesOf(least).least), bytes >> 20));
    }
    StepLimits& limits = plan_.limits;
    limits.pages = static_cast<int>(pages);
    limits.context = ContextWithin(pages);
    limits.history_pages = static_cast<int>(HistoryPages(pages, limits.context));
    plan_.forward = ForwardLimits::For(backend_.device(), limits.tokens,
                                       MostPaddedSequences(limits), limits.context);
    return absl::OkStatus();
  }

  int64_t ScratchBytes() const {
    int64_t corrections = std::ssize(precisions_.head_bias);
    for (const KvFormat& format : precisions_.kv_formats)
      corrections += std::ssize(format.means) + std::ssize(format.scales);
    return Forward(model_, plan_.forward).DeviceBytes(backend_) + MaxStepInputBytes(plan_.limits) +
           SampleBytes(plan_.limits) + corrections * int64_t{sizeof(float)} +
           plan_.padding_pages * (plan_.state.page_bytes + kHistoryPageBytes) +
           (on_host_ ? 0 : DriverBytes(model_, plan_.limits, backend_.memory().total_bytes));
  }

  const ModelSpec& model_;
  const MemoryBudget& budget_;
  const Precisions& precisions_;
  const ModelOptions& options_;
  const Backend& backend_;
  const bool on_host_;
  const int wanted_context_;
  MemoryPlan plan_;
};

}  // namespace

absl::StatusOr<MemoryPlan> PlanMemory(const ModelSpec& model, const MemoryBudget& budget,
                                      const Precisions& precisions, const ModelOptions& options,
                                      const Backend& backend) {
  RETURN_IF_ERROR(CheckOptions(model, options));
  return MemoryPlanner(model, budget, precisions, options, backend).Plan();
}

}  // namespace bitsift::model
