#pragma once

#include <algorithm>
#include <cmath>
#include <span>

namespace bitsift {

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

}  // namespace bitsift
