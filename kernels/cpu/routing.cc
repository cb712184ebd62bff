// Chooses each token's experts. That is little work beside the experts' own, so it is scalar code.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "kernels/cpu/device.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::cpu {
namespace {

// Fills `ranked` with the indexes of the keys, the best `count` of them first and in order. A NaN
// is the best of all.
void RankKeys(std::span<const float> keys, int count, std::span<int32_t> ranked) {
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::partial_sort(ranked, ranked.begin() + count, {}, [&](int32_t index) {
    return std::pair(std::isnan(keys[index]) ? -kInfinity : -keys[index], index);
  });
}

template <typename Real>
Real Logistic(Real x) {
  return 1 / (1 + std::exp(-x));
}

void ScoreExperts(Scoring scoring, std::span<const float> logits, std::span<float> scores) {
  if (scoring == Scoring::kSigmoid) {
    std::ranges::transform(logits, scores.begin(), Logistic<float>);
    return;
  }
  const float peak = std::ranges::max(logits);
  double total = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    scores[i] = std::exp(logits[i] - peak);
    total += scores[i];
  }
  for (float& score : scores) score /= total;
}

// Rules out the experts of all but the best groups.
void KeepBestGroups(const RouteOp& op, std::span<float> keys) {
  const size_t size = op.experts / op.groups;
  std::array<float, kMaxExpertGroups> group_keys;
  for (int group = 0; group < op.groups; ++group) {
    float best = -kInfinity;
    float second = -kInfinity;
    for (const float key : keys.subspan(group * size, size)) {
      const bool leads = key > best || std::isnan(key);
      second = std::max(second, leads ? std::exchange(best, key) : key);
    }
    group_keys[group] = best + second;
  }
  std::array<int32_t, kMaxExpertGroups> storage;
  const std::span ranked = std::span(storage).first(op.groups);
  RankKeys(group_keys, op.chosen_groups, ranked);
  for (const int32_t group : ranked.subspan(op.chosen_groups))
    std::ranges::fill(keys.subspan(group * size, size), -kInfinity);
}

void RankExperts(const RouteOp& op, std::span<const float> logits, std::span<int32_t> ranked) {
  if (op.bias == nullptr && op.groups == 1) return RankKeys(logits, op.routes.choices, ranked);
  std::array<float, kMaxExperts> storage = {};
  const std::span keys = std::span(storage).first(op.experts);
  ScoreExperts(op.scoring, logits, keys);
  // One NaN spoils every score of a softmax, and only the logits say which expert has it.
  if (std::isnan(keys[0])) return RankKeys(logits, op.routes.choices, ranked);
  for (int i = 0; op.bias != nullptr && i < op.experts; ++i) keys[i] += op.bias[i];
  if (op.groups > 1) KeepBestGroups(op, keys);
  RankKeys(keys, op.routes.choices, ranked);
}

void RouteToken(const RouteOp& op, int64_t token) {
  const int choices = op.routes.choices;
  const std::span logits(op.logits + token * (op.experts + op.extra_width), op.experts);
  std::array<int32_t, kMaxExperts> storage;
  const std::span ranked = std::span(storage).first(op.experts);
  RankExperts(op, logits, ranked);

  // The experts whose shares add up to 1.
  const bool softmax = op.scoring == Scoring::kSoftmax;
  const std::span sharers = ranked.first(op.renormalize ? choices : softmax ? op.experts : 0);
  float peak = -kInfinity;
  for (const int32_t expert : sharers) peak = std::max(peak, logits[expert]);
  const auto share = [&](int32_t expert) -> double {
    return softmax ? std::exp(logits[expert] - peak) : Logistic<double>(logits[expert]);
  };
  double total = sharers.empty() ? 1 : 0;
  for (const int32_t expert : sharers) total += share(expert);
  for (int i = 0; i < choices; ++i) {
    const float factor = op.factors != nullptr ? op.factors[ranked[i]] : 1;
    op.routes.experts[token * choices + i] = ranked[i];
    op.routes.weights[token * choices + i] = share(ranked[i]) / total * factor;
  }
}

}  // namespace

template <>
void Plan(const Device& /*device*/, const RouteOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const RouteOp& op) {
  constexpr int kFloatsForAnExponential = 32;
  device.ForEach(op.tokens, int64_t{op.experts} * kFloatsForAnExponential,
                 [&](int64_t token, int /*thread*/) { RouteToken(op, token); });
}

}  // namespace bitsift::cpu
