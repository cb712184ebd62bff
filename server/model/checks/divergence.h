#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace bitsift::model {

// KL(softmax(baseline) || softmax(other)), in nats, for finite logits.
inline double KlDivergence(std::span<const float> baseline, std::span<const float> other) {
  const float baseline_best = std::ranges::max(baseline);
  const float other_best = std::ranges::max(other);
  // With p = exp(b) / B and q = exp(m) / M, KL = sum(exp(b) * (b - m)) / B + log(M / B).
  double baseline_total = 0;
  double other_total = 0;
  double weighted_gap = 0;
  for (size_t id = 0; id < baseline.size(); ++id) {
    const float b = baseline[id] - baseline_best;
    const float m = other[id] - other_best;
    const double weight = std::exp(b);
    baseline_total += weight;
    other_total += std::exp(m);
    weighted_gap += weight * (b - m);
  }
  // Rounding can take the divergence of near twins below 0.
  return std::max(weighted_gap / baseline_total + std::log(other_total / baseline_total), 0.0);
}

// Of two sets of logits, [tokens][vocabulary]: the KL divergence that this share of the tokens stay
// under. A token with a logit that is not finite counts as 0.
inline double DivergenceQuantile(std::span<const float> baseline, std::span<const float> other,
                                 size_t vocabulary, double share) {
  std::vector<double> divergences;
  for (size_t first = 0; first < baseline.size(); first += vocabulary) {
    const double divergence =
        KlDivergence(baseline.subspan(first, vocabulary), other.subspan(first, vocabulary));
    divergences.push_back(std::isnan(divergence) ? 0 : divergence);
  }
  const auto quantile = divergences.begin() + static_cast<ptrdiff_t>(share * divergences.size());
  std::ranges::nth_element(divergences, quantile);
  return *quantile;
}

}  // namespace bitsift::model
