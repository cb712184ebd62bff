#include "server/model/run/decode_buckets.h"

#include <algorithm>
#include <bit>

namespace bitsift::model {
namespace {

constexpr int kBucketStep = kMostPaddingSequences + 1;

}  // namespace

bool CanBeGraph(const StepPlan& plan) {
  const auto is_like_first = [&](const StepPlan::Run& run) {
    return run.length == 1 && run.samples == 1 && run.precision == plan.runs[0].precision;
  };
  return std::ssize(plan.runs) <= kMostGraphSequences &&
         std::ranges::all_of(plan.runs, is_like_first);
}

void PadToBucket(const StepPlan& plan, const StepLimits& limits, StepPlan& padded) {
  const auto runs = static_cast<int>(plan.runs.size());
  const int64_t bucket =
      runs < kBucketStep ? std::bit_ceil(plan.runs.size()) : RoundUp(runs, kBucketStep);
  padded = plan;
  for (int added = 0; runs + added < std::min<int64_t>(bucket, limits.sequences); ++added) {
    padded.runs.push_back({.length = 1, .precision = plan.runs[0].precision, .samples = 1});
    padded.tokens.push_back(0);
    padded.history_pages.push_back(limits.history_pages + added);
    // The groups can share a page: at position 0, a layer reads only what it has just written.
    for (size_t i = 0; i < limits.groups.size(); ++i) {
      const StateSpec group = limits.groups[i];
      padded.pages[i].insert(padded.pages[i].end(), group.TablePages(0, 1),
                             group.recurrent_pages > 0 ? kNoStatePage : limits.pages + added);
    }
    // A copy of a real sample, so that padding adds no other way of reading the head.
    padded.samples.push_back(plan.samples.back());
    padded.samples.back().token = runs + added;
  }
}

int MostGraphs(int sequences) {
  constexpr int kSmallBuckets = 3;  // 1, 2 and 4
  const auto buckets = static_cast<int>(
      kSmallBuckets + CeilDiv(std::min(sequences, kMostGraphSequences), kBucketStep));
  // The two modes with allowed tokens have no graph, but each precision has one without the head.
  return buckets * kHeadModes;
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
