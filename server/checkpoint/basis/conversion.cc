#include "server/checkpoint/basis/conversion.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "base/status.h"
#include "kernels/random.h"

namespace bitsift::checkpoint {
namespace {

// The rotation that a size and a seed stand for in stored records, so it must never change: random
// signs, the Hartley transform, and the reflection that takes the image of the ones back to them.
// The quantizer's RandomRotation is the same map as a matrix.
class RecordedRotation {
 public:
  RecordedRotation(int64_t size, uint64_t seed) : seed_(seed), wave_(size) {
    for (int64_t i = 0; i < size; ++i) {
      const double angle = 2 * std::numbers::pi * i / size;
      wave_[i] = (std::cos(angle) + std::sin(angle)) / std::sqrt(size);
    }
    mirror_ = SignedHartley(std::vector<float>(size, 1));
    for (double& value : mirror_) value -= 1;
    const double squared = std::inner_product(mirror_.begin(), mirror_.end(), mirror_.begin(), 0.0);
    if (squared > 0) reflection_ = 2 / squared;
  }

  void Turn(std::span<float> block) const {
    const std::vector<double> image = SignedHartley(block);
    const double along =
        reflection_ * std::inner_product(image.begin(), image.end(), mirror_.begin(), 0.0);
    for (size_t i = 0; i < block.size(); ++i)
      block[i] = static_cast<float>(image[i] - along * mirror_[i]);
  }

 private:
  std::vector<double> SignedHartley(std::span<const float> block) const {
    const size_t size = block.size();
    std::vector<double> image(size);
    for (size_t i = 0; i < size; ++i) {
      const double value = RandomBits(seed_, i) % 2 == 0 ? block[i] : -block[i];
      for (size_t k = 0; k < size; ++k) image[k] += value * wave_[i * k % size];
    }
    return image;
  }

  uint64_t seed_;
  std::vector<double> wave_;
  std::vector<double> mirror_;  // the reflection's normal, of any length
  double reflection_ = 0;       // 2 / |mirror_|^2
};

using TermAxis = std::vector<float> RankOneTerm::*;

void RotateTerms(const BasisStep& step, TermAxis axis, std::vector<RankOneTerm>& terms) {
  const RecordedRotation rotation(step.size, step.seed);
  for (RankOneTerm& term : terms) {
    const std::span<float> channels = term.*axis;
    const int64_t blocks =
        step.indexes.empty() ? std::ssize(channels) / step.size : std::ssize(step.indexes);
    for (int64_t i = 0; i < blocks; ++i) {
      const int64_t block = step.indexes.empty() ? i : step.indexes[i];
      rotation.Turn(channels.subspan(block * step.size, step.size));
    }
  }
}

void ApplyBasisStep(const BasisStep& step, TermAxis axis, ConvertedDelta& delta) {
  if (step.kind == BasisStep::Kind::kRotate) return RotateTerms(step, axis, delta.terms);
  for (RankOneTerm& term : delta.terms) {
    std::vector<float>& channels = term.*axis;
    if (step.kind == BasisStep::Kind::kScale) {
      for (size_t i = 0; i < channels.size(); ++i) channels[i] *= step.values[i];
    } else if (step.kind == BasisStep::Kind::kKeep) {
      // The indexes ascend, so none is overwritten before it is read.
      for (size_t i = 0; i < step.indexes.size(); ++i) channels[i] = channels[step.indexes[i]];
      channels.resize(step.indexes.size());
    } else {
      const auto amount = static_cast<float>(
          std::inner_product(channels.begin(), channels.end(), step.values.begin(), 0.0));
      delta.bias.resize(term.outputs.size());
      for (size_t i = 0; i < delta.bias.size(); ++i) delta.bias[i] += amount * term.outputs[i];
    }
  }
}

}  // namespace

absl::StatusOr<ConvertedDelta> ConvertDelta(const MatrixBasis& basis,
                                            std::vector<RankOneTerm> terms) {
  for (const RankOneTerm& term : terms) {
    if (std::ssize(term.outputs) == basis.rows && std::ssize(term.inputs) == basis.columns)
      continue;
    return Invalid("expected a delta of %d outputs and %d inputs, got %d and %d", basis.rows,
                   basis.columns, term.outputs.size(), term.inputs.size());
  }
  ConvertedDelta delta{.terms = std::move(terms)};
  if (delta.terms.empty()) return delta;
  // Outputs first, so that a folded bias is summed in the new basis.
  for (const auto& step : basis.outputs) ApplyBasisStep(*step, &RankOneTerm::outputs, delta);
  for (const auto& step : basis.inputs) ApplyBasisStep(*step, &RankOneTerm::inputs, delta);
  return delta;
}

}  // namespace bitsift::checkpoint
