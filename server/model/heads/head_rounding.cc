#include "server/model/heads/head_rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/copies.h"
#include "kernels/quant/float_formats.h"
#include "kernels/quant/scale_layout.h"

namespace bitsift::model {
namespace {

// Makes each block's values whole steps, the largest 127 of them. Every back end then multiplies
// them without rounding, whose error would be as large as the correction.
void MakeExact(std::span<float> values) {
  for (size_t first = 0; first < values.size(); first += kScaleColumns) {
    const auto block =
        values.subspan(first, std::min<size_t>(kScaleColumns, values.size() - first));
    const float largest =
        std::abs(std::ranges::max(block, {}, [](float x) { return std::abs(x); }));
    if (largest == 0) continue;
    // With four bits in the step, its multiples fit f16's eleven.
    int exponent = 0;
    const float mantissa = std::frexp(largest / 127, &exponent);
    const float step = std::ldexp(std::round(16 * mantissa) / 16, exponent);
    for (float& value : block) value = std::round(value / largest * 127) * step;
  }
}

}  // namespace

std::vector<float> DominantMean(std::span<const float> vectors, int64_t width) {
  const auto count = static_cast<double>(vectors.size() / width);  // NOLINT(*-integer-division)
  std::vector<double> mean(width);
  double squares = 0;
  for (size_t i = 0; i < vectors.size(); ++i) {
    mean[i % width] += vectors[i] / count;
    squares += double{vectors[i]} * vectors[i] / count;
  }
  const double mean_squares = std::inner_product(mean.begin(), mean.end(), mean.begin(), 0.0);
  if (!std::isfinite(squares) || mean_squares <= 0.75 * squares) return {};
  return {mean.begin(), mean.end()};
}

std::optional<QuantMatrix> DominantMeanRow(const QuantMatrix& matrix) {
  constexpr int64_t kMostSampledRows = 512;
  const int64_t rows = std::min(matrix.rows(), kMostSampledRows);
  const int64_t columns = matrix.columns();
  std::vector<float> sample(rows * columns);
  for (int64_t i = 0; i < rows; ++i)
    matrix.DecodeRow(i * matrix.rows() / rows, std::span(sample).subspan(i * columns, columns));
  const std::vector<float> mean = DominantMean(sample, columns);
  const auto fits_f16 = [](float value) { return std::isfinite(F16ToFloat(FloatToF16(value))); };
  if (mean.empty() || !std::ranges::all_of(mean, fits_f16)) return std::nullopt;
  QuantMatrix row({Codec::kF16}, 1, columns);
  for (int64_t i = 0; i < columns; ++i) row.SetCode(0, i, FloatToF16(mean[i]));
  return row;
}

QuantMatrix SubtractRow(const QuantMatrix& matrix, const QuantMatrix& row, ThreadPool& pool) {
  std::vector<float> subtracted(matrix.columns());
  row.DecodeRow(0, subtracted);
  QuantMatrix result({Codec::kF32}, matrix.rows(), matrix.columns());
  pool.ParallelFor(matrix.rows(), 64, [&](int64_t begin, int64_t end, int /*thread*/) {
    std::vector<float> values(matrix.columns());
    for (int64_t i = begin; i < end; ++i) {
      matrix.DecodeRow(i, values);
      std::ranges::transform(values, subtracted, values.begin(), std::minus());
      std::memcpy(result.mutable_codes(i).data(), values.data(), result.row_bytes());
    }
  });
  return result;
}

absl::StatusOr<std::vector<float>> CorrectiveHeadBias(const WeightSource& source, Backend& backend,
                                                      const EndWeights& weights,
                                                      std::vector<float> mean, ThreadPool& pool) {
  const TensorSpec& spec = source.head();
  if (mean.empty() || !source.Quantizes(spec) || source.model().head.mixer)
    return std::vector<float>();
  MakeExact(mean);

  ASSIGN_OR_RETURN(const Buffer input, CopyToDevice(backend, mean));
  ASSIGN_OR_RETURN(const Buffer output, backend.Allocate(spec.rows * int64_t{sizeof(float)}));
  const auto multiply = [&](const Weights* matrix) {
    backend.Run(LinearOp{.tokens = 1,
                         .input = As<float>(input),
                         .weights = {&matrix, 1},
                         .output = As<float>(output)});
    return CopyToHost(backend, As<float>(output), matrix->rows());
  };
  ASSIGN_OR_RETURN(std::vector<float> bias, multiply(weights.head.matrices[0]));
  std::vector<float> mean_logit = {0};
  if (weights.head_mean != nullptr) {
    ASSIGN_OR_RETURN(mean_logit, multiply(weights.head_mean));
  }

  ASSIGN_OR_RETURN(const QuantMatrix original, source.Import(spec, pool));
  pool.ParallelFor(spec.rows, 64, [&](int64_t begin, int64_t end, int /*thread*/) {
    std::vector<float> row(spec.columns);
    for (int64_t i = begin; i < end; ++i) {
      original.DecodeRow(i, row);
      const double exact = std::transform_reduce(row.begin(), row.end(), mean.begin(), 0.0);
      bias[i] = static_cast<float>(exact - mean_logit[0] - bias[i]);
    }
  });
  source.Release(spec);
  return bias;
}

}  // namespace bitsift::model
