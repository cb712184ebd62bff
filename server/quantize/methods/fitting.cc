#include "server/quantize/methods/fitting.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/quant/quantize.h"
#include "server/quantize/methods/rescaling.h"
#include "server/quantize/methods/rounding.h"

namespace bitsift::quantizer {
namespace {

// The indexes of the `count` highest scores, ascending.
Indexes Highest(const Row& scores, int64_t count) {
  Indexes indexes = Ascending(scores.size());
  std::ranges::stable_sort(indexes, std::greater(), [&](int64_t i) { return scores[i]; });
  indexes.resize(count);
  std::ranges::sort(indexes);
  return indexes;
}

class Fitter {
 public:
  Fitter(FitProblem problem, const Recipe& recipe, ThreadPool& pool)
      : problem_(std::move(problem)), moments_(problem_.moments), recipe_(recipe), pool_(pool) {
    for (const FitTarget& target : problem_.targets) {
      const QuantMatrix original = std::move(*target.matrix);  // freed, as a head is large
      weights_.push_back(Decode(original));
    }
  }

  absl::StatusOr<InputChange> Run() && {
    const bool has_tokens = moments_.tokens > 0;
    const bool fits_bias = has_tokens && recipe_.stages.distill && !problem_.bias.empty();
    if (fits_bias) SetMeansAside();
    if (has_tokens && recipe_.stages.distill) RETURN_IF_ERROR(Distill());
    if (problem_.kept_inputs > 0) RETURN_IF_ERROR(Prune());
    if (has_tokens && recipe_.stages.rescales() && !problem_.channels.empty())
      RETURN_IF_ERROR(Rescale());
    for (size_t i = 0; i < weights_.size(); ++i) RETURN_IF_ERROR(Round(i));
    if (fits_bias) AddToBias(-1, moments_.mean);
    NoteInputSteps();
    return std::move(change_);
  }

 private:
  bool MayRefit(size_t i) const { return !problem_.targets[i].choice.frozen; }

  void NoteInputSteps() const {
    for (const FitTarget& target : problem_.targets) {
      checkpoint::BasisSteps& steps = target.basis->inputs;
      if (!change_.kept.empty()) steps.push_back(KeepStep(change_.kept));
      if (change_.divisors.size() > 0)
        steps.push_back(StepOfValues(checkpoint::BasisStep::Kind::kScale, change_.divisors));
    }
  }

  double InputsPerToken() const { return 1.0 * moments_.hessian.rows() / moments_.tokens; }

  // Few tokens leave much to chance, so they are trusted less.
  Matrix DampedHessian(double least_damping = 0) const {
    constexpr double kChance = 0.1;
    Matrix damped = moments_.hessian;
    const double damping = std::max(least_damping, recipe_.damping + kChance * InputsPerToken());
    const float typical = damped.diagonal().mean() + 1e-3F * moments_.mean.cwiseAbs2().mean();
    damped.diagonal().array() += static_cast<float>(damping) * typical;
    return damped;
  }

  void AddToBias(float sign, const Row& input) {
    float* bias = problem_.bias.data();
    for (const Matrix& weights : weights_) {
      for (const auto row : weights.rowwise()) *bias++ += sign * row.dot(input);
    }
  }

  // A bias can make the mean output exact, whatever becomes of the weights. It holds that mean
  // until they are settled, and they are fitted to the deviations alone.
  void SetMeansAside() {
    if (problem_.misses_outputs) {
      AddToBias(1, moments_.mean);
      Eigen::Map<Row>(problem_.bias.data(), std::ssize(problem_.bias)) += moments_.miss_mean;
    } else {
      AddToBias(1, moments_.mean + moments_.miss_mean);
    }
    for (int64_t i = 0; i < moments_.hessian.rows(); ++i)
      moments_.hessian.row(i) -= moments_.mean[i] * moments_.mean;
    for (int64_t i = 0; i < moments_.cross.rows(); ++i)
      moments_.cross.row(i) -= moments_.miss_mean[i] * moments_.mean;
  }

  // Least squares for the change in the weights, so that damping pulls towards the original ones.
  // Most of a miss is noise that no weights can mend, and a few tokens' noise would be learned.
  absl::Status Distill() {
    constexpr double kNoise = 1.5;
    ASSIGN_OR_RETURN(const Cholesky hessian,
                     Cholesky::Of(DampedHessian(kNoise * InputsPerToken())));
    const Matrix change = hessian.Solve(moments_.cross, pool_);
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (!MayRefit(i)) continue;
      weights_[i] += problem_.misses_outputs ? change : MatMul(weights_[i], change, pool_);
    }
    return absl::OkStatus();
  }

  // What it would cost to lose each input alone, once the others have made up for it.
  absl::StatusOr<Row> Saliences(bool refits) const {
    Row sizes = weights_[0].colwise().squaredNorm();
    if (moments_.tokens == 0) return sizes;
    if (!refits) return Row(sizes.cwiseProduct(moments_.hessian.diagonal().transpose()));
    ASSIGN_OR_RETURN(const Cholesky hessian, Cholesky::Of(DampedHessian()));
    const Matrix inverse = hessian.Solve(Matrix::Identity(sizes.size(), sizes.size()), pool_);
    return Row(sizes.cwiseQuotient(inverse.diagonal().transpose()));
  }

  // A few at a time: of two inputs that stand in for each other, only one may go.
  absl::Status Prune() {
    constexpr int64_t kRounds = 6;
    Matrix& weights = weights_[0];
    const bool refits = moments_.tokens > 0 && recipe_.stages.distill && MayRefit(0);
    const int64_t each_round = CeilDiv(weights.cols() - problem_.kept_inputs, kRounds);
    change_.kept = Ascending(weights.cols());
    while (weights.cols() > problem_.kept_inputs) {
      ASSIGN_OR_RETURN(const Row saliences, Saliences(refits));
      const Indexes kept =
          Highest(saliences, std::max(problem_.kept_inputs, weights.cols() - each_round));
      Matrix lost = std::exchange(weights, ColumnsOf(weights, kept));
      for (size_t i = 0; i < kept.size(); ++i) {
        lost.col(kept[i]).setZero();
        change_.kept[i] = change_.kept[kept[i]];
      }
      change_.kept.resize(kept.size());
      if (moments_.tokens == 0) continue;
      const Matrix with_kept = ColumnsOf(moments_.hessian, kept);
      moments_.hessian = RowsOf(with_kept, kept);
      moments_.mean = ColumnsOf(moments_.mean, kept);
      moments_.peak = ColumnsOf(moments_.peak, kept);
      if (!refits) continue;
      ASSIGN_OR_RETURN(const Cholesky hessian, Cholesky::Of(DampedHessian()));
      weights += hessian.Solve(MatMul(lost, with_kept, pool_), pool_);
    }
    problem_.channels.resize(std::min<size_t>(problem_.channels.size(), weights.cols()));
    return absl::OkStatus();
  }

  absl::Status Rescale() {
    std::vector<RowSample> samples;
    for (size_t i = 0; i < weights_.size(); ++i) {
      const QuantFormat format = problem_.targets[i].choice.format;
      if (problem_.targets[i].is_gate && MayRefit(i)) continue;
      if (!IsQuantized(format.codec)) return absl::OkStatus();
      const Indexes rows = Spread(weights_[i].rows(), kSampledRows);
      samples.push_back(
          {RowsOf(weights_[i], rows), format, 1.0F * weights_[i].rows() / rows.size()});
    }
    ASSIGN_OR_RETURN(change_.divisors, ChooseDivisors(recipe_.stages, samples, moments_.peak,
                                                      DampedHessian(), problem_.channels, pool_));
    for (Matrix& weights : weights_) weights = ScaleColumns(std::move(weights), change_.divisors);
    const Row factors = change_.divisors.cwiseInverse();
    moments_.mean.array() *= factors.array();
    for (int64_t i = 0; i < factors.size(); ++i)
      moments_.hessian.row(i).array() *= factors[i] * factors.array();
    return absl::OkStatus();
  }

  absl::StatusOr<QuantMatrix> Rounded(const Matrix& weights, QuantFormat format) const {
    if (moments_.tokens == 0) return Quantize(ViewOf(weights), format, pool_);
    if (recipe_.stages.gptq) return RoundWithFeedback(weights, DampedHessian(), format, pool_);
    return RoundWeighted(weights, DampedHessian().diagonal().transpose(), format, pool_);
  }

  absl::Status Round(size_t i) {
    const FitTarget& target = problem_.targets[i];
    ASSIGN_OR_RETURN(*target.matrix, Rounded(weights_[i], target.choice.format));
    const Indexes rows = Spread(weights_[i].rows(), kSampledRows);
    const Matrix wanted = RowsOf(weights_[i], rows);
    if (!problem_.bias.empty()) weights_[i] = Decode(*target.matrix);
    const auto energy = [&](const Matrix& sample) -> double {
      return moments_.tokens > 0 ? OutputEnergy(sample, moments_.hessian, pool_)
                                 : sample.squaredNorm();
    };
    target.error->noise += energy(Decode(*target.matrix, rows) - wanted);
    target.error->signal += energy(wanted);
    return absl::OkStatus();
  }

  FitProblem problem_;
  Moments& moments_;
  const Recipe& recipe_;
  ThreadPool& pool_;
  std::vector<Matrix> weights_;  // of each target
  InputChange change_;
};

}  // namespace

absl::StatusOr<InputChange> Fit(FitProblem problem, const Recipe& recipe, ThreadPool& pool) {
  return Fitter(std::move(problem), recipe, pool).Run();
}

}  // namespace bitsift::quantizer
