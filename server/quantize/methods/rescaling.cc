#include "server/quantize/methods/rescaling.h"

#include <algorithm>

#include "base/status.h"
#include "server/quantize/methods/rounding.h"

namespace bitsift::quantizer {
namespace {

// `sizes` to the power `strength`: the largest for each channel, bounded, and centred on 1.
Row AsDivisors(const Row& sizes, float strength, const Indexes& channels) {
  constexpr float kWidestRange = 1e4;
  std::vector<float> largest(sizes.size(), sizes.maxCoeff() / kWidestRange);
  for (int64_t i = 0; i < sizes.size(); ++i)
    largest[channels[i]] = std::max(largest[channels[i]], sizes[i]);
  Row divisors(sizes.size());
  for (int64_t i = 0; i < sizes.size(); ++i) divisors[i] = std::pow(largest[channels[i]], strength);
  return divisors / std::sqrt(divisors.minCoeff()) / std::sqrt(divisors.maxCoeff());
}

// Gives an input and its column the same largest magnitude, which suits 8-bit activations.
Row Smooth(std::span<const RowSample> samples, const Row& peak, const Indexes& channels) {
  Row weights = Row::Zero(peak.size());
  for (const RowSample& sample : samples) {
    for (const auto row : sample.rows.rowwise()) weights = weights.cwiseMax(row.cwiseAbs());
  }
  if (weights.maxCoeff() == 0) return Row::Ones(peak.size());
  return AsDivisors(peak.cwiseQuotient(weights.cwiseMax(weights.maxCoeff() / 100)), 0.5F, channels);
}

absl::StatusOr<double> RoundingLoss(std::span<const RowSample> samples, const Row& divisors,
                                    const Matrix& hessian, ThreadPool& pool) {
  const Row importance = hessian.diagonal().transpose().cwiseQuotient(divisors.cwiseAbs2());
  double loss = 0;
  for (const RowSample& sample : samples) {
    ASSIGN_OR_RETURN(const QuantMatrix rounded, RoundWeighted(ScaleColumns(sample.rows, divisors),
                                                              importance, sample.format, pool));
    const Matrix error = ScaleColumns(Decode(rounded), divisors.cwiseInverse()) - sample.rows;
    loss += sample.share * OutputEnergy(error, hessian, pool);
  }
  return loss;
}

}  // namespace

absl::StatusOr<Row> ChooseDivisors(const Stages& stages, std::span<const RowSample> samples,
                                   const Row& peak, const Matrix& hessian, const Indexes& channels,
                                   ThreadPool& pool) {
  Row start = stages.smooth ? Smooth(samples, peak, channels) : Row::Ones(peak.size());
  if (!stages.awq) return start;
  // AWQ gives finer steps to the columns of large inputs, by whichever power of their size does
  // best.
  constexpr int kStrengths = 10;
  const Row sizes = hessian.diagonal().transpose().cwiseSqrt().cwiseQuotient(start);
  Row best = start;
  double least_loss = std::numeric_limits<double>::infinity();
  for (int i = 0; i < kStrengths; ++i) {
    const Row divisors = start.cwiseProduct(AsDivisors(sizes, 1.0F * i / kStrengths, channels));
    ASSIGN_OR_RETURN(const double loss, RoundingLoss(samples, divisors, hessian, pool));
    if (loss < least_loss) best = divisors;
    least_loss = std::min(least_loss, loss);
  }
  return best;
}

double OutputEnergy(const Matrix& rows, const Matrix& hessian, ThreadPool& pool) {
  return std::max(0.0, MatMul(rows, hessian, pool).cwiseProduct(rows).cast<double>().sum());
}

}  // namespace bitsift::quantizer
