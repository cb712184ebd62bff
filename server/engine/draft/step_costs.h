// What a runner's steps cost, by their number of tokens, learnt from the steps that it runs.
#pragma once

#include <array>
#include <optional>

#include "absl/time/time.h"

namespace bitsift::engine {

// A cost is a level times a shape. The level follows the contexts and the machine's other work, and
// so moves quickly. The shape is a slope for each doubling of the tokens, on logarithmic scales: 0
// while memory is the limit, and 1 once arithmetic is. It is learnt only from the ratios of
// neighbouring steps, in which the level cancels.
class StepCosts {
 public:
  explicit StepCosts(bool is_gpu);

  // Whether the level means anything yet. The shape always does.
  bool measured() const { return steps_ >= kLeastSteps; }

  double Seconds(double tokens) const;

  void Record(int sequences, int tokens, absl::Duration took);

  // For a step of another kind, after which the sequences may be others.
  void Interrupt() { last_.reset(); }

 private:
  static constexpr int kLeastSteps = 4;
  static constexpr int kDoublings = 7;  // The slope of any later one is 1.
  using Slopes = std::array<double, kDoublings>;

  struct Step {
    int sequences = 0;
    int tokens = 0;
    double log_seconds = 0;
  };

  double LogShape(double tokens) const;
  void LearnShape(const Step& before, const Step& after);

  const Slopes prior_;
  Slopes slopes_;
  double log_level_ = 0;
  int steps_ = 0;  // up to kLeastSteps
  std::optional<Step> last_;
};

}  // namespace bitsift::engine
