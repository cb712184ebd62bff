#include "server/model/run/decode_buckets.h"

#include <algorithm>
#include <bit>
#include <set>

namespace bitsift::model {
namespace {

constexpr int kBucketStep = kMostPaddingSequences;

int RoundUpSequences(int count) {
  return static_cast<int>(count < kBucketStep ? std::bit_ceil<unsigned>(count)
                                              : RoundUp(count, kBucketStep));
}

Bucket SizeOf(const StepPlan& plan) {
  return {static_cast<int>(plan.runs.size()), static_cast<int>(plan.tokens.size())};
}

void AddPaddingRun(int index, int length, const StepLimits& limits, StepPlan& plan) {
  plan.runs.push_back({.length = length, .precision = plan.runs[0].precision});
  plan.tokens.insert(plan.tokens.end(), length, 0);
  if (limits.reads_hidden_states)
    plan.hidden_slots.insert(plan.hidden_slots.end(), length, plan.hidden_slots.front());
  plan.history_pages.push_back(limits.history_pages + index);
  // The groups can share a page: from position 0, a layer reads only what it has just written.
  for (size_t i = 0; i < limits.groups.size(); ++i) {
    const StateSpec group = limits.groups[i];
    plan.pages[i].insert(plan.pages[i].end(), group.TablePages(0, length),
                         group.recurrent_pages > 0 ? kNoStatePage : limits.pages + index);
  }
}

}  // namespace

Bucket BucketOf(Bucket step, const StepLimits& limits) {
  if (step.tokens == step.sequences) {
    const int sequences = std::min(RoundUpSequences(step.sequences), limits.sequences);
    return {sequences, sequences};
  }
  // Padding would cost a lone stream of a mixture the weights of further experts.
  if (step.sequences == 1) return step;
  const int sequences = RoundUpSequences(step.sequences + 1);
  const int64_t tokens = RoundUp(step.tokens + sequences - step.sequences, kLongestShortRun);
  return {sequences, static_cast<int>(tokens)};
}

bool HasVerifyingGraph(Bucket step, const StepLimits& limits) {
  // A draft runner's steps take in the accepted drafts, and so have the same sizes.
  return limits.drafts > 0 && limits.context >= kLongestShortRun &&
         BucketOf(step, limits).tokens <= std::min(kMostVerifiedTokens, limits.tokens);
}

std::vector<Bucket> VerifyingSteps(const StepLimits& limits) {
  std::vector<Bucket> steps;
  std::set<Bucket> buckets;
  for (int sequences = 1; sequences <= std::min(limits.sequences, kMostVerifiedTokens);
       ++sequences) {
    const int most = sequences * kLongestShortRun;
    for (Bucket step = {sequences, sequences + 1};
         step.tokens <= most && HasVerifyingGraph(step, limits); ++step.tokens) {
      if (buckets.insert(BucketOf(step, limits)).second) steps.push_back(step);
    }
  }
  return steps;
}

int MostPaddedSequences(const StepLimits& limits) {
  if (!limits.asynchronous || limits.drafts == 0 || limits.sequences == 1) return limits.sequences;
  const int verifying =
      std::min({RoundUpSequences(limits.sequences + 1), kMostVerifiedTokens, limits.tokens});
  return std::max(limits.sequences, verifying);
}

bool CanBeGraph(const StepPlan& plan, const StepLimits& limits) {
  const auto is_like_first = [&](const StepPlan::Run& run) {
    return run.length <= kLongestShortRun && run.precision == plan.runs[0].precision;
  };
  const Bucket step = SizeOf(plan);
  return !plan.samples.empty() && std::ranges::all_of(plan.runs, is_like_first) &&
         (step.tokens == step.sequences ? step.sequences <= kMostGraphSequences
                                        : HasVerifyingGraph(step, limits));
}

void PadToBucket(const StepPlan& plan, const StepLimits& limits, StepPlan& padded) {
  const Bucket step = SizeOf(plan);
  const Bucket bucket = BucketOf(step, limits);
  padded = plan;
  for (int added = 0; step.sequences + added < bucket.sequences; ++added) {
    const int later_runs = bucket.sequences - step.sequences - added - 1;
    const int room = bucket.tokens - SizeOf(padded).tokens - later_runs;
    AddPaddingRun(added, std::min(room, kLongestShortRun), limits, padded);
  }
  // Copies of a real sample, so that padding adds no other way of reading the head.
  StepPlan::Sample filler = plan.samples.back();
  filler.hidden_slot = kNoRow;
  padded.runs.back().samples += bucket.tokens - static_cast<int>(plan.samples.size());
  padded.samples.resize(bucket.tokens, filler);
  padded.never_scans = step.tokens > step.sequences;
}

void WidenToBucket(const StepLimits& limits, Batch& batch) {
  batch.longest_context = limits.context;
  batch.longest_run = std::min(kLongestShortRun, batch.tokens - batch.sequences + 1);
}

int MostGraphs(const StepLimits& limits) {
  constexpr int kSmallBuckets = 3;  // 1, 2 and 4
  const auto buckets = static_cast<int>(
      kSmallBuckets + CeilDiv(std::min(limits.sequences, kMostGraphSequences), kBucketStep));
  // The two modes with allowed tokens have no graph, but each precision has one without the head.
  return buckets * kHeadModes + static_cast<int>(VerifyingSteps(limits).size()) * (kHeadModes - 1);
}

bool GraphIncludesHead(const StepInputs& inputs) {
  int first_mode = 0;
  while (inputs.mode_starts[first_mode + 1] == 0) ++first_mode;
  const bool has_one_mode = inputs.mode_starts[first_mode + 1] == inputs.samples;
  // Lists of allowed tokens, masks and biases change their lengths from step to step.
  return has_one_mode && inputs.most_allowed == 0 && inputs.masks == nullptr &&
         inputs.biases == nullptr && !inputs.wants_alternatives;
}

}  // namespace bitsift::model
