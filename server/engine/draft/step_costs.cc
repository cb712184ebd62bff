#include "server/engine/draft/step_costs.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace bitsift::engine {
namespace {

// Where a device starts from. Both err towards cheap, as only a step that is tried is measured.
constexpr std::array kCpuSlopes = {0.12, 0.25, 0.5, 0.75, 0.9, 1.0, 1.0};
constexpr std::array kGpuSlopes = {0.04, 0.04, 0.06, 0.1, 0.2, 0.35, 0.6};

// A step that was descheduled says little, so an error counts only up to this, as a logarithm.
constexpr double kLargestError = 0.3;
constexpr double kLevelGain = 0.25;
constexpr double kShapeGain = 0.12;
// With each step. A slope that noise has made too steep to try would otherwise stay so.
constexpr double kReturnToPrior = 1.0 / 2048;

// How far so many tokens reach into a doubling, as a natural logarithm.
double ReachInto(int doubling, int tokens) {
  return std::clamp(std::log2(tokens) - doubling, 0.0, 1.0) * std::numbers::ln2;
}

}  // namespace

StepCosts::StepCosts(bool is_gpu) : prior_(is_gpu ? kGpuSlopes : kCpuSlopes), slopes_(prior_) {}

double StepCosts::LogShape(double tokens) const {
  const double doublings = std::log2(tokens);
  double sum = std::max(doublings - kDoublings, 0.0);
  for (int i = 0; i < kDoublings; ++i) sum += slopes_[i] * std::clamp(doublings - i, 0.0, 1.0);
  return sum * std::numbers::ln2;
}

double StepCosts::Seconds(double tokens) const { return std::exp(log_level_ + LogShape(tokens)); }

void StepCosts::Record(int sequences, int tokens, absl::Duration took) {
  if (took <= absl::ZeroDuration()) return Interrupt();
  const Step step = {sequences, tokens, std::log(absl::ToDoubleSeconds(took))};
  if (last_ && last_->sequences == sequences && last_->tokens != tokens) LearnShape(*last_, step);
  last_ = step;
  for (int i = 0; i < kDoublings; ++i) slopes_[i] += kReturnToPrior * (prior_[i] - slopes_[i]);

  const double level = step.log_seconds - LogShape(tokens);
  if (measured()) {
    log_level_ += kLevelGain * std::min(level - log_level_, kLargestError);
  } else {
    // The first steps find the caches cold.
    log_level_ = steps_++ == 0 ? level : std::min(level, log_level_);
  }
}

// Normalized least mean squares.
void StepCosts::LearnShape(const Step& before, const Step& after) {
  const double expected = LogShape(after.tokens) - LogShape(before.tokens);
  const double error =
      std::clamp(after.log_seconds - before.log_seconds - expected, -kLargestError, kLargestError);
  Slopes reaches;
  double norm = 0.25;  // so that steps of nearly one size, whose ratio is mostly noise, count less
  for (int i = 0; i < kDoublings; ++i) {
    reaches[i] = ReachInto(i, after.tokens) - ReachInto(i, before.tokens);
    norm += reaches[i] * reaches[i];
  }
  for (int i = 0; i < kDoublings; ++i)
    slopes_[i] = std::clamp(slopes_[i] + kShapeGain * error * reaches[i] / norm, 0.0, 1.0);
}

}  // namespace bitsift::engine
