#include "server/model/fit/fit.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace bitsift::model {
namespace {

// Some options, with the outline of the weights that they load.
struct Candidate {
  int context() const {
    return options.context > 0 ? options.context : outline->model.spec.context;
  }

  const ModelOutline* outline;
  ModelOptions options;
  std::vector<std::string> flags;  // by which the options differ from the question's

  Candidate With(const char* flag, std::string value) const {
    Candidate changed = *this;
    changed.flags.insert(changed.flags.end(), {flag, std::move(value)});
    return changed;
  }
};

class FitAssessor {
 public:
  FitAssessor(const FitQuestion& question, const Backend& backend)
      : question_(question), backend_(backend) {}

  absl::StatusOr<Fit> Assess() && {
    ASSIGN_OR_RETURN(const ModelOutline outline, OutlineModel(question_.order));
    const Candidate asked = {&outline, question_.order.options};
    Fit fit = {.load = Load(asked)};
    fit.fits = Holds(fit.load, asked);
    if (fit.fits) {
      fit.total = *fit.load;
      return fit;
    }
    ASSIGN_OR_RETURN(fit.total, Need(asked));
    FindRemedies(asked);
    fit.remedies = std::move(remedies_);
    return fit;
  }

 private:
  int SequencesOf(const Candidate& candidate) const {
    return question_.whole_batch ? candidate.options.max_batch : 1;
  }

  absl::StatusOr<Forecast> Load(const Candidate& candidate) const {
    return ForecastLoad(*candidate.outline, candidate.options, question_.memory, backend_);
  }

  bool Holds(const absl::StatusOr<Forecast>& load, const Candidate& candidate) const {
    return load.ok() && load->context == candidate.context() &&
           load->sequences >= SequencesOf(candidate);
  }

  // The load with just enough KV cache for the sequences, if memory were no object.
  absl::StatusOr<Forecast> Need(const Candidate& candidate) const {
    constexpr int64_t kVast = int64_t{1} << 56;
    const FreeMemory vast = {.device = {question_.memory.device.total_bytes, kVast},
                             .host_bytes = kVast,
                             .is_measured = false};
    ModelOptions options = candidate.options;
    options.context = candidate.context();
    options.kv_cache_bytes = 0;
    options.memory_fraction = 0;
    ASSIGN_OR_RETURN(const Forecast roomy,
                     ForecastLoad(*candidate.outline, options, vast, backend_));
    options.kv_cache_bytes = MiB(SequencesOf(candidate) * roomy.sequence_bytes) << 20;
    return ForecastLoad(*candidate.outline, options, vast, backend_);
  }

  // Keeps the candidate as a remedy if it fits, with a size for the KV cache if it needs one.
  bool Try(Candidate candidate) {
    absl::StatusOr<Forecast> load = Load(candidate);
    if (!Holds(load, candidate) && candidate.options.memory_fraction == 0) {
      const absl::StatusOr<Forecast> need = Need(candidate);
      // That flag would let the model fill the memory, so this keeps the default's margin.
      if (!need.ok() || need->total_bytes() > UsableBytes({}, question_.memory.device.free_bytes))
        return false;
      candidate = candidate.With("--kv-cache-mb", absl::StrCat(MiB(need->cache_bytes)));
      candidate.options.kv_cache_bytes = MiB(need->cache_bytes) << 20;
      load = Load(candidate);
    }
    if (!Holds(load, candidate)) return false;
    remedies_.push_back({std::move(candidate.flags), *std::move(load)});
    return true;
  }

  // Tries a flag with each power of two under `limit`, down to `least`. The very largest number
  // that fits would stop fitting whenever another program took a little memory.
  bool TryLess(const Candidate& base, const char* flag, int64_t limit, int64_t least,
               absl::FunctionRef<void(ModelOptions&, int)> set) {
    for (auto value = static_cast<int>(std::bit_floor<uint64_t>(limit - 1)); value >= least;
         value /= 2) {
      Candidate candidate = base.With(flag, absl::StrCat(value));
      set(candidate.options, value);
      if (Try(std::move(candidate))) return true;
    }
    return false;
  }

  bool TryFewerSequences(const Candidate& base) {
    return TryLess(base, "--max-batch", SequencesOf(base), 1,
                   [](ModelOptions& options, int count) { options.max_batch = count; });
  }

  bool TryShorterContext(const Candidate& base) {
    constexpr int kLeastUsefulContext = 256;
    return TryLess(base, "--context", base.context(), kLeastUsefulContext,
                   [](ModelOptions& options, int tokens) { options.context = tokens; });
  }

  bool TryLessOfBoth(const Candidate& base) {
    if (SequencesOf(base) == 1) return false;
    Candidate single = base.With("--max-batch", "1");
    single.options.max_batch = 1;
    return TryShorterContext(single);
  }

  bool TryExpertCache(const Candidate& base) {
    const ModelInfo& weights = base.outline->model.info;
    if (backend_.device().shares_host_memory || weights.experts == 0) return false;
    return TryLess(base, "--expert-cache-mb", MiB(weights.expert_bytes),
                   MiB(weights.expert_bytes / weights.experts), [](ModelOptions& options, int mib) {
                     options.expert_cache_bytes = int64_t{mib} << 20;
                   });
  }

  void TryNarrowerKvCache(const Candidate& base) {
    if (base.options.kv_type == KvType::kInt8 || base.options.kv_type == KvType::kFp8) return;
    Candidate candidate = base.With("--kv-cache", "int8");
    candidate.options.kv_type = KvType::kInt8;
    Try(std::move(candidate));
  }

  // Calls `attempt` with ever narrower weights until it succeeds. Weights that are stored quantized
  // cannot be quantized again, and give no candidate.
  void TryNarrowerWeights(const Candidate& asked,
                          absl::FunctionRef<bool(const Candidate&)> attempt) {
    for (const char* name : {"int8", "int6", "int4"}) {
      Candidate candidate = asked.With("--quantize", name);
      ModelOptions& options = candidate.options;
      options.weights.quantize = *ParseFormat(name);
      if (options.draft &&
          std::ranges::none_of(asked.outline->draft->tensors, &TensorSummary::imported)) {
        options.draft->weights.quantize = options.weights.quantize;
      }
      const absl::StatusOr<ModelOutline> outline = OutlineModel({question_.order.path, options});
      if (!outline.ok() ||
          outline->model.info.weight_bytes >= asked.outline->model.info.weight_bytes) {
        continue;
      }
      candidate.outline = &*outline;
      if (attempt(candidate)) return;
    }
  }

  // Each changes one thing. Only if none of those is enough does one change several.
  void FindRemedies(const Candidate& asked) {
    if (Try(asked)) return;
    TryFewerSequences(asked);
    TryShorterContext(asked);
    TryNarrowerKvCache(asked);
    TryNarrowerWeights(asked, [&](const Candidate& narrower) { return Try(narrower); });
    TryExpertCache(asked);
    if (!remedies_.empty() || TryLessOfBoth(asked)) return;
    TryNarrowerWeights(asked, [&](const Candidate& narrower) {
      TryFewerSequences(narrower);
      TryShorterContext(narrower);
      TryExpertCache(narrower);
      return !remedies_.empty() || TryLessOfBoth(narrower);
    });
  }

  const FitQuestion& question_;
  const Backend& backend_;
  std::vector<Remedy> remedies_;
};

}  // namespace

absl::StatusOr<Fit> AssessFit(const FitQuestion& question, const Backend& backend) {
  return FitAssessor(question, backend).Assess();
}

}  // namespace bitsift::model
