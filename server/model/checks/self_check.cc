#include "server/model/checks/self_check.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "kernels/random.h"
#include "server/model/run/decode_buckets.h"
#include "server/model/run/plan_builder.h"

namespace bitsift::model {
namespace {

// `most`, and then each power of two below it and the number half way between two of them. No
// kernel serves a narrower range of sizes.
std::vector<int> SizesDownFrom(int most) {
  std::vector<int> sizes = {most};
  for (int power = static_cast<int>(std::bit_floor<unsigned>(most)); power > 0; power /= 2) {
    for (const int size : {power + power / 2, power}) {
      if (size < sizes.back()) sizes.push_back(size);
    }
  }
  return sizes;
}

// Whether a step and the cache have room for so many tokens, in new sequences of up to `length`.
bool HasRoomFor(const StepLimits& limits, int tokens, int length) {
  const int64_t sequences = CeilDiv(tokens, length);
  const int64_t pages = int64_t{tokens / length} * PagesFor(length) + PagesFor(tokens % length);
  return sequences <= limits.sequences && pages <= limits.history_pages &&
         pages * PagedGroups(limits.groups) + sequences * RecurrentPages(limits.groups) <=
             limits.pages;
}

// The most tokens, up to `most`, that there is room for in new sequences of up to `length`.
int MostTokens(const StepLimits& limits, int most, int length) {
  while (most > 1 && !HasRoomFor(limits, most, length)) --most;
  return most;
}

template <typename T>
bool HaveSameBits(const std::vector<T>& a, const std::vector<T>& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

// One try of a model with the fast paths that its GPU has now.
class SelfCheck {
 public:
  SelfCheck(CheckableModel& model, GpuBackend& gpu)
      : model_(model),
        gpu_(gpu),
        limits_(model.limits()),
        sequences_(MostTokens(limits_, limits_.sequences, 1)),
        tokens_(MostTokens(limits_, limits_.tokens, limits_.context)) {
    if (limits_.codec == Codec::kInt4Plus4) precisions_.push_back(Precision::kCoarse);
  }

  absl::Status ProveKernels() {
    const absl::Cleanup unchecked = [this] { gpu_.SetChecks({}); };
    gpu_.SetChecks({.operations = true, .drops_repeats = true, .tunes = true});
    for (const Precision precision : precisions_) RETURN_IF_ERROR(CheckOperations(precision));
    gpu_.SetChecks({});
    RETURN_IF_ERROR(CheckSampling());
    return CheckOverlap();
  }

  // Captures the graphs, and returns their number.
  absl::StatusOr<int> ProveGraphs() {
    const absl::Cleanup unchecked = [this] { gpu_.SetChecks({}); };
    const std::vector<StepPlan> captured = CaptureGraphs();
    RETURN_IF_ERROR(gpu_.Finish());
    const auto verifies = [](const StepPlan& plan) {
      return plan.tokens.size() > plan.runs.size();
    };
    const auto first_verifying = std::ranges::find_if(captured, verifies);
    RETURN_IF_ERROR(CheckGraphs({captured.begin(), first_verifying}));
    RETURN_IF_ERROR(CheckGraphs({first_verifying, captured.end()}));
    return static_cast<int>(captured.size());
  }

 private:
  std::vector<int32_t> RandomTokens(int count) const {
    std::vector<int32_t> ids(count);
    for (int i = 0; i < count; ++i)
      ids[i] = static_cast<int32_t>(RandomBits(count, i) % limits_.vocabulary);
    return ids;
  }

  // New sequences of up to `length` tokens each. The last `samples` tokens are sampled.
  StepPlan Plan(int tokens, int length, int samples, const Steering& steering,
                Precision precision = Precision::kFull, TokenFilter filter = {}) const {
    const std::vector<int32_t> ids = RandomTokens(tokens);
    PlanBuilder builder(limits_);
    for (int first = 0; first < tokens; first += length) {
      const int end = std::min(first + length, tokens);
      builder.AddRun(first / length, 0, std::span(ids).subspan(first, end - first), precision);
      for (int i = std::max(first, tokens - samples); i < end; ++i)
        builder.AddSample(i - first, &steering, kNoToken, filter);
    }
    StepPlan plan = builder.TakePlan();
    // Otherwise the head's operations would depend on what earlier scans have cost.
    plan.always_scans = samples <= kMostScannedSamples;
    return plan;
  }

  StepPlan Decode(int sequences, const Steering& steering, Precision precision = Precision::kFull,
                  TokenFilter filter = {}) const {
    return Plan(sequences, 1, sequences, steering, precision, filter);
  }

  // Runs that are as even as they can be, with a sample for each token.
  StepPlan Verify(Bucket step, const Steering& steering, Precision precision) const {
    PlanBuilder builder(limits_);
    for (int run = 0; run < step.sequences; ++run) {
      const int length = (step.tokens + run) / step.sequences;
      builder.AddRun(run, 0, RandomTokens(length), precision);
      for (int i = 0; i < length; ++i) builder.AddSample(i, &steering);
    }
    return builder.TakePlan();
  }

  // The shortest sequences that fit a step of these tokens, as those cost attention the least.
  int LengthFor(int tokens) const {
    if (tokens <= sequences_) return 1;
    int length = kPageTokens;
    while (length < limits_.context && !HasRoomFor(limits_, tokens, length)) length += kPageTokens;
    return std::min(length, limits_.context);
  }

  absl::Status RunWhole(const StepPlan& plan) {
    return model_.RunStep(plan, model_.layers()).status();
  }

  // The largest step comes first, so that an operation finds real activations in its inputs even if
  // the one before it was dropped.
  absl::Status CheckOperations(Precision precision) {
    for (const int tokens : SizesDownFrom(tokens_)) {
      const bool fills_head = tokens == tokens_ || (tokens <= model_.logit_rows() &&
                                                    std::has_single_bit<unsigned>(tokens));
      const int samples = fills_head ? std::min(tokens, model_.logit_rows()) : 1;
      RETURN_IF_ERROR(RunWhole(Plan(tokens, LengthFor(tokens), samples, scored_, precision)));
    }
    for (const int sequences : SizesDownFrom(sequences_)) {
      if (sequences == sequences_ || std::has_single_bit<unsigned>(sequences))
        RETURN_IF_ERROR(RunWhole(Decode(sequences, greedy_, precision)));
    }
    Steering listed = scored_;
    listed.allowed_tokens = {0, limits_.vocabulary - 1};
    listed.allowed_tokens.resize(std::min(limits_.vocabulary, 2));
    RETURN_IF_ERROR(RunWhole(Decode(1, listed, precision)));
    Steering biased = scored_;
    biased.biases = {{0, 1}};
    const std::vector<uint32_t> mask(MaskWords(limits_.vocabulary), 0x55555555);
    RETURN_IF_ERROR(RunWhole(Decode(1, biased, precision, {.mask = mask})));
    RETURN_IF_ERROR(RunWhole(Decode(1, with_alternatives_, precision)));
    return RunWhole(Decode(1, top_k_, precision));
  }

  // CheckOperations has proved the head's GEMM. This compares the sampling after it with the
  // host's.
  absl::Status CheckSampling() {
    // A step through all the layers would capture its graph, which ProveGraphs would then miss.
    const int layers = std::min(model_.layers() - 1, 1);
    ASSIGN_OR_RETURN(const auto greedy, model_.RunStep(Decode(1, greedy_), layers));
    ASSIGN_OR_RETURN(const auto scored, model_.RunStep(Decode(1, scored_), layers));
    std::vector<float> logits(limits_.vocabulary);
    RETURN_IF_ERROR(model_.ReadLogits(logits));
    // Weights that give a NaN fail each request in the same way on any device.
    if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); }))
      return absl::OkStatus();
    const auto [least, best] = std::ranges::minmax(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(double{logit} - best);
    const auto is_near_best = [&](int32_t token, double tolerance) {
      return token >= 0 && token < limits_.vocabulary && best - logits[token] <= tolerance;
    };
    // The selective head adds up its rows in another order, so it may break a near tie otherwise.
    if (is_near_best(scored.samples[0].token, 0) &&
        std::abs(scored.samples[0].logprob + std::log(total)) < 1e-3 &&
        is_near_best(greedy.samples[0].token, 0x1p-7 * (best - least))) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError("a greedy sample is not the likeliest token");
  }

  // Runs the plan with a wait after each operation, and then `repeats` times as a request would.
  absl::Status CheckRepeats(const StepPlan& plan, int layers, int repeats, const char* what) {
    gpu_.SetChecks({.serial = true});
    ASSIGN_OR_RETURN(const auto expected, model_.RunStep(plan, layers));
    gpu_.SetChecks({});
    // A step that did nothing must not pass on what the serial one left.
    StepPlan other = plan;
    for (int32_t& token : other.tokens) token = (token + 1) % limits_.vocabulary;
    RETURN_IF_ERROR(model_.RunStep(other, 0).status());
    for (int i = 0; i < repeats; ++i) {
      ASSIGN_OR_RETURN(const auto actual, model_.RunStep(plan, layers));
      if (HaveSameBits(actual.residual, expected.residual) &&
          HaveSameBits(actual.samples, expected.samples)) {
        continue;
      }
      return absl::FailedPreconditionError(
          absl::StrFormat("%s of %d tokens gives other bits than its operations do one at a time",
                          what, plan.tokens.size()));
    }
    return absl::OkStatus();
  }

  // In the varied layers, each kernel follows those that it does in the whole model. The sizes are
  // one token, a small batch and a large one.
  absl::Status CheckOverlap() {
    if (!gpu_.fast_paths().dependent_launch) return absl::OkStatus();
    for (const int size : {1, 12, 72}) {
      const int tokens = std::min(size, tokens_);
      const StepPlan plan = Plan(tokens, LengthFor(tokens), 0, greedy_);
      RETURN_IF_ERROR(CheckRepeats(plan, model_.varied_layers(), 2, "a step"));
    }
    return absl::OkStatus();
  }

  // Returns a plan for each graph: those that decode, and then those that verify, the smallest
  // first.
  std::vector<StepPlan> CaptureGraphs() {
    std::vector<StepPlan> captured;
    for (int sequences = 1; sequences <= std::min(sequences_, kMostGraphSequences); ++sequences) {
      for (const Precision precision : precisions_) {
        for (const Steering* steering : {&scored_, &greedy_, &with_alternatives_}) {
          const StepPlan plan = Decode(sequences, *steering, precision);
          if (model_.CaptureStep(plan)) captured.push_back(plan);
        }
      }
    }
    for (const Bucket step : VerifyingSteps(limits_)) {
      if (step.sequences > sequences_) break;
      for (const Precision precision : precisions_) {
        for (const Steering* steering : {&scored_, &greedy_, &with_alternatives_}) {
          const StepPlan plan = Verify(step, *steering, precision);
          if (model_.CaptureStep(plan)) captured.push_back(plan);
        }
      }
    }
    return captured;
  }

  // The graphs are all made in one way, so a slow device replays only as many as it has time for.
  absl::Status CheckGraphs(std::span<const StepPlan> plans) {
    constexpr int kReplays = 2;
    const absl::Time deadline = absl::Now() + absl::Seconds(1);
    for (const StepPlan& plan : plans) {
      RETURN_IF_ERROR(CheckRepeats(plan, model_.layers(), kReplays, "the graph of a step"));
      if (absl::Now() > deadline) break;
    }
    return absl::OkStatus();
  }

  CheckableModel& model_;
  GpuBackend& gpu_;
  const StepLimits& limits_;
  const int sequences_;  // the most that the KV cache lets a step have
  const int tokens_;
  std::vector<Precision> precisions_ = {Precision::kFull};

  // Each of these makes the head run other operations.
  const Steering greedy_ = {.settings = {.temperature = 0}};
  const Steering top_k_ = {.settings = {.top_k = 2}};
  const Steering scored_ = {.settings = {.temperature = 0}, .wants_logprob = true};
  const Steering with_alternatives_ = {
      .settings = {.temperature = 0}, .wants_logprob = true, .wants_alternatives = true};
};

// Returns each model's number of graphs.
absl::StatusOr<std::vector<int>> ProveModels(std::span<CheckableModel* const> models,
                                             GpuBackend& gpu) {
  for (CheckableModel* model : models) {
    // Otherwise the operations that an earlier model has proved would be dropped, and this model's
    // others would read activations that nothing wrote. Restart forgets graphs, so those come last.
    if (model != models.front()) RETURN_IF_ERROR(gpu.Restart(gpu.fast_paths()));
    RETURN_IF_ERROR(SelfCheck(*model, gpu).ProveKernels());
  }
  std::vector<int> graphs;
  for (CheckableModel* model : models) {
    ASSIGN_OR_RETURN(graphs.emplace_back(), SelfCheck(*model, gpu).ProveGraphs());
  }
  return graphs;
}

void AddTuning(const TuningReport& tuning, SelfCheckReport& report) {
  int rejected = 0;
  int postponed = 0;
  std::string first_reason;
  for (const auto& [name, candidates, chosen, is_postponed] : tuning.tunings) {
    // If all failed, a fast path was turned off, and has a note of its own.
    if (chosen.empty()) continue;
    const auto is_timed = [](const Tuning::Candidate& one) { return one.time.has_value(); };
    report.timed_cases += std::ranges::any_of(candidates, is_timed) ? 1 : 0;
    postponed += is_postponed ? 1 : 0;
    for (const Tuning::Candidate& candidate : candidates) {
      if (!candidate.failure.ok() && rejected++ == 0)
        first_reason =
            absl::StrFormat("%s, for %s: %s", candidate.name, name, candidate.failure.message());
    }
  }
  if (rejected > 0) {
    report.notes.push_back(
        absl::StrFormat("the GPU's self-check rejected %d choices of kernel, the first of them %s",
                        rejected, first_reason));
  }
  if (postponed > 0) {
    report.notes.push_back(absl::StrFormat(
        "%d shapes and batch sizes are left for the next start to tune (see --cuda-tune-seconds)",
        postponed));
  }
  if (!tuning.saving.ok()) {
    report.notes.push_back(
        absl::StrFormat("kernels will be timed again at the next start (see XDG_CACHE_HOME): %s",
                        tuning.saving.message()));
  }
}

// Finds the fast paths to do without.
class Fallback {
 public:
  Fallback(std::span<CheckableModel* const> models, GpuBackend& gpu)
      : models_(models), gpu_(gpu), paths_(gpu.fast_paths()) {}

  absl::Status Run() {
    const absl::Time start = absl::Now();
    result_ = ProveModels(models_, gpu_);
    // Each with the failure that came while it was on.
    std::vector<std::pair<FastPath, absl::Status>> given_up;
    for (const FastPath& path : kFastPaths) {
      if (result_.ok() || !(paths_.*path.on)) continue;
      given_up.emplace_back(path, result_.status());
      RETURN_IF_ERROR(TryWith(path, false));
    }
    RETURN_IF_ERROR(WithContext(result_.status(), kFailsWithoutFastPaths));
    // The last one made the difference. Each of the others may have been innocent.
    SelfCheckReport report;
    for (size_t i = 0; i < given_up.size(); ++i) {
      auto& [path, failure] = given_up[i];
      if (i + 1 < given_up.size()) {
        RETURN_IF_ERROR(TryWith(path, true));
        if (result_.ok()) continue;
        failure = result_.status();
        paths_.*path.on = false;
      }
      report.notes.push_back(
          absl::StrFormat("the GPU's self-check turned off %s: %s", path.name, failure.message()));
    }
    if (!result_.ok()) RETURN_IF_ERROR(TryWith(given_up.back().first, false));
    RETURN_IF_ERROR(result_.status());
    AddTuning(gpu_.FinishTuning(), report);
    report.time = absl::Now() - start;
    for (size_t i = 0; i < models_.size(); ++i) {
      report.graphs = (*result_)[i];
      models_[i]->NotePassed(report);
      report.notes.clear();  // They are about the device, so once is enough.
    }
    return absl::OkStatus();
  }

 private:
  // Fails only if there can be no further try.
  absl::Status TryWith(const FastPath& path, bool on) {
    paths_.*path.on = on;
    if (const absl::Status restart = gpu_.Restart(paths_); !restart.ok()) {
      return {
          restart.code(),
          absl::StrFormat("the GPU cannot recover from a failure in its self-check (start again "
                          "with --cuda-tune-seconds 0, or with --cuda-disable): %s",
                          (result_.ok() ? restart : result_.status()).message())};
    }
    result_ = ProveModels(models_, gpu_);
    return absl::OkStatus();
  }

  std::span<CheckableModel* const> models_;
  GpuBackend& gpu_;
  FastPaths paths_;
  absl::StatusOr<std::vector<int>> result_;  // of the last try
};

}  // namespace

absl::Status RunSelfCheck(std::span<CheckableModel* const> models, GpuBackend& gpu) {
  return Fallback(models, gpu).Run();
}

}  // namespace bitsift::model
