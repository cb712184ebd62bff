#include "server/model/run/decode_buckets.h"

#include <algorithm>
#include <bit>

namespace bitsift {
namespace {

constexpr int kBucketStep = kMostPaddingSequences + 1;

}  // namespace

bool IsRepeatable(const StepPlan& plan) {
  const size_t runs = plan.runs.size();
  const auto is_like_first = [&](const StepPlan::Run& run) {
    return run.precision == plan.runs[0].precision;
  };
  return runs <= size_t{kMostRepeatedSequences} && plan.tokens.size() == runs &&
         plan.samples.size() == runs && std::ranges::all_of(plan.runs, is_like_first);
}

void PadToBucket(const StepPlan& plan, const StepLimits& limits, StepPlan& padded) {
  const auto runs = static_cast<int>(plan.runs.size());
  const int64_t bucket =
      runs < kBucketStep ? std::bit_ceil(plan.runs.size()) : RoundUp(runs, kBucketStep);
  padded = plan;
  for (int added = 0; runs + added < std::min<int64_t>(bucket, limits.sequences); ++added) {
    padded.runs.push_back({.length = 1, .precision = plan.runs[0].precision});
    padded.tokens.push_back(0);
    padded.pages.push_back(limits.pages + added);
    padded.sample_tokens.push_back(runs + added);
    // So it reads the head in a way that the step does anyway.
    padded.samples.push_back(plan.samples.back());
  }
}

int MostGraphs(int sequences) {
  constexpr int kSmallBuckets = 3;  // 1, 2 and 4
  const auto buckets = static_cast<int>(
      kSmallBuckets + CeilDiv(std::min(sequences, kMostRepeatedSequences), kBucketStep));
  // The two modes with allowed tokens have no graph, but each precision has one without the head.
  return buckets * kHeadModes;
}

StepKey::StepKey(const StepInputs& inputs) {
  int mode = 0;
  while (inputs.mode_starts[mode + 1] == 0) ++mode;
  // Lists of allowed tokens, masks and biases change their lengths from step to step.
  includes_head = inputs.mode_starts[mode + 1] == inputs.samples && inputs.most_allowed == 0 &&
                  inputs.masks == nullptr && inputs.biases == nullptr && !inputs.wants_alternatives;
  const int coarse = inputs.coarse_tokens > 0 ? 1 : 0;
  key = (inputs.samples * 2 + coarse) * (kHeadModes + 1) + (includes_head ? mode : kHeadModes);
}

}  // namespace bitsift
