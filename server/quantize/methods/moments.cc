#include "server/quantize/methods/moments.h"

#include "base/status.h"

namespace bitsift::quantizer {
namespace {

constexpr int64_t kChunk = Workbench::kChunkTokens;
constexpr int64_t kBand = Workbench::kBandFeatures;

}  // namespace

MomentSum::MomentSum(Workbench& bench, int64_t inputs, int64_t misses)
    : bench_(bench),
      inputs_(inputs),
      chunk_(inputs + 1 + misses, kChunk),
      peak_(Row::Zero(inputs)) {}

void MomentSum::Add(const Matrix& inputs, const Matrix& misses, const Row& weights) {
  constexpr int64_t kLineFloats = 16;
  const Row factors = weights.size() > 0 ? weights : Row::Ones(inputs.rows());
  for (int64_t done = 0; done < inputs.rows() && status_.ok();) {
    const int64_t tokens = std::min(inputs.rows() - done, kChunk - filled_);
    // Tiles of whole cache lines on both sides.
    const auto transpose = [&](const Matrix& from, int64_t first_row) {
      ForEachRun(from.cols(), kLineFloats, bench_.pool(), [&](int64_t first, int64_t count) {
        for (int64_t tile = 0; tile < tokens; tile += kLineFloats) {
          const int64_t end = std::min(tokens, tile + kLineFloats);
          for (int64_t feature = first; feature < first + count; ++feature) {
            float* to = &chunk_(first_row + feature, filled_);
            for (int64_t t = tile; t < end; ++t)
              to[t] = from(done + t, feature) * factors[done + t];
          }
        }
      });
    };
    transpose(inputs, 0);
    chunk_.row(inputs_).segment(filled_, tokens) = factors.segment(done, tokens);
    transpose(misses, inputs_ + 1);
    done += tokens;
    filled_ += tokens;
    if (filled_ == kChunk) status_ = Flush();
  }
  tokens_ += inputs.rows();
}

absl::Status MomentSum::Flush() {
  Backend& backend = bench_.backend();
  chunk_.rightCols(kChunk - std::exchange(filled_, 0)).setZero();
  for (int64_t i = 0; i < inputs_; ++i)
    peak_[i] = std::max(peak_[i], chunk_.row(i).cwiseAbs().maxCoeff());
  const bool is_first = bands_.empty();
  const int64_t bytes = chunk_.size() * sizeof(float);
  if (is_first) {
    ASSIGN_OR_RETURN(device_chunk_, backend.Allocate(bytes));
  }
  backend.Upload(device_chunk_.get(), chunk_.data(), bytes);
  for (int64_t first = 0; first <= inputs_; first += kBand) {
    const int64_t width = std::min(kBand, inputs_ + 1 - first);
    if (is_first) {
      ASSIGN_OR_RETURN(bands_.emplace_back(),
                       backend.Allocate((chunk_.rows() - first) * width * sizeof(float)));
    }
    const auto* start = reinterpret_cast<const std::byte*>(&chunk_(first, 0));
    ASSIGN_OR_RETURN(const std::unique_ptr<Weights> packed,
                     backend.Pack(QuantMatrix::View(Codec::kF32, width, kChunk, start)));
    const Weights* band = packed.get();
    for (int64_t row = first; row < chunk_.rows(); row += bench_.most_tokens()) {
      backend.Run(LinearOp{.tokens = std::min<int>(bench_.most_tokens(), chunk_.rows() - row),
                           .input = As<float>(device_chunk_) + row * kChunk,
                           .weights = {&band, 1},
                           .accumulate = !is_first,
                           .output = As<float>(bands_[first / kBand]) + (row - first) * width});
    }
    RETURN_IF_ERROR(backend.Finish());
  }
  return absl::OkStatus();
}

absl::StatusOr<Moments> MomentSum::Finish() && {
  RETURN_IF_ERROR(status_);
  if (filled_ > 0) RETURN_IF_ERROR(Flush());
  if (tokens_ == 0) return Moments{};
  Matrix sums = Matrix::Zero(chunk_.rows(), inputs_ + 1);
  for (int64_t first = 0; first <= inputs_; first += kBand) {
    Matrix band(sums.rows() - first, std::min(kBand, sums.cols() - first));
    bench_.backend().Download(band.data(), bands_[first / kBand].get(),
                              band.size() * sizeof(float));
    RETURN_IF_ERROR(bench_.status());
    sums.block(first, first, band.rows(), band.cols()) = band;
  }
  if (!sums.allFinite()) return absl::OutOfRangeError("the activations are not finite");
  const float total = sums(inputs_, inputs_);
  if (total == 0 || sums.diagonal().head(inputs_).isZero(0)) return Moments{};
  sums /= total;
  const int64_t misses = sums.rows() - inputs_ - 1;
  return Moments{.tokens = tokens_,
                 .mean = sums.row(inputs_).head(inputs_),
                 .hessian = sums.topLeftCorner(inputs_, inputs_).selfadjointView<Eigen::Lower>(),
                 .miss_mean = sums.col(inputs_).tail(misses).transpose(),
                 .cross = sums.bottomLeftCorner(misses, inputs_),
                 .peak = peak_};
}

}  // namespace bitsift::quantizer
