#include "clients/cpp/loadtest/sweep.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace bitsift {
namespace {

constexpr double kResolution = 1.05;

// To three digits, so that the rate in a report can be typed again.
double Rounded(double rate) {
  const double scale = std::pow(10, 2 - std::floor(std::log10(rate)));
  return std::round(rate * scale) / scale;
}

std::optional<double> LowestMiss(std::span<const SweepStep> steps) {
  std::optional<double> lowest;
  for (const SweepStep& step : steps) {
    if (!step.miss.empty()) lowest = std::min(step.rate, lowest.value_or(step.rate));
  }
  return lowest;
}

}  // namespace

std::string DescribeTarget(const LatencyTarget& target) {
  std::vector<std::string> limits;
  for (const Latency& latency : kLatencies) {
    const double limit = target.*latency.limit;
    if (limit > 0) limits.push_back(absl::StrFormat("%s ≤ %g ms", latency.name, limit));
  }
  return absl::StrFormat("p%d %s", target.percentile, absl::StrJoin(limits, ", "));
}

std::string FindMiss(const LoadResults& results, const LatencyTarget& target) {
  if (results.failed > 0) return absl::StrFormat("%d failed", results.failed);
  if (results.rejected > 0) return absl::StrFormat("%d rejected", results.rejected);
  for (const Latency& latency : kLatencies) {
    const double limit = target.*latency.limit;
    if (limit > 0 && (results.*latency.times).Percentile(target.percentile) > limit) {
      return absl::StrFormat("%s over %g ms", latency.name, limit);
    }
  }
  return results.FellBehind() ? "backlog grew" : "";
}

const SweepStep* BestStep(std::span<const SweepStep> steps) {
  const SweepStep* best = nullptr;
  for (const SweepStep& step : steps) {
    if (step.miss.empty() && (best == nullptr || step.rate > best->rate)) best = &step;
  }
  return best;
}

std::optional<double> NextRate(std::span<const SweepStep> steps, const SearchLimits& limits) {
  if (std::ssize(steps) >= limits.steps) return std::nullopt;
  const SweepStep* const best = BestStep(steps);
  const std::optional<double> miss = LowestMiss(steps);
  double rate = limits.first_rate;
  if (best != nullptr && miss) {
    if (*miss <= best->rate * kResolution) return std::nullopt;
    rate = std::sqrt(best->rate * *miss);
  } else if (best != nullptr) {
    rate = best->rate * 2;
  } else if (miss) {
    rate = *miss / 2;
  }
  rate = Rounded(std::min(std::max(rate, limits.least_rate), kMaxRate));
  // At either end of the range.
  if (std::ranges::find(steps, rate, &SweepStep::rate) != steps.end()) return std::nullopt;
  return rate;
}

std::string Conclude(const Sweep& sweep) {
  const SweepStep* const best = BestStep(sweep.steps);
  const std::optional<double> miss = LowestMiss(sweep.steps);
  if (best == nullptr && !miss) return "No step ran to its end.";
  if (best == nullptr) {
    return absl::StrFormat("No rate met the target, down to %g %ss/s.", *miss,
                           sweep.subject.Unit());
  }
  return absl::StrFormat("The highest rate within the target is %g %ss/s (%.0f tokens/s); %s.",
                         best->rate, sweep.subject.Unit(),
                         best->results.PerSecond(best->results.new_tokens),
                         miss ? absl::StrFormat("%g missed it", *miss) : "none higher was tried");
}

}  // namespace bitsift
