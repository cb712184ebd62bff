#include <algorithm>
#include <cmath>

#include "kernels/host_backend.h"
#include "kernels/quant/dither.h"
#include "kernels/quant/float_formats.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

// One output of an operation that has one matrix and no activation.
float RowOutput(const LinearOp& op, int64_t row, Precision precision, const float* input) {
  const float bias = op.bias != nullptr ? op.bias[row] : 0;
  return op.scale * (Dot(RowOf(*op.weights[0], 0, row, precision), input) + bias);
}

// How far a row's output may lie above that of the scan.
double MostAboveScan(const RescoreOp& op, int64_t row, const float* input) {
  const QuantMatrix& matrix = SliceOf(*op.scanned(), 0);
  const InputMap& map = matrix.input_map();
  double squares = 0;
  double dither = 0;
  for (int64_t column = 0; column < matrix.columns(); ++column) {
    const double scale = matrix.Params(row, column / matrix.format().group_size).scale;
    const double term = scale * map.ScaleOf(column) * input[map.InputOf(column)];
    squares += term * term;
    if (op.copy != nullptr) dither += term * DitherOf(column);
  }
  const double factor = op.linear.scale * matrix.row_factor(row);
  return factor * dither + op.error_bound() * std::abs(factor) * std::sqrt(squares);
}

}  // namespace

template <>
void Run(const ChosenRowsOp& op) {
  const LinearOp& linear = op.linear;
  const Weights& matrix = *linear.weights[0];
  for (int t = 0; t < linear.tokens; ++t) {
    const std::vector<float> input = NormedInput(linear, t);
    float* output = linear.output + t * matrix.rows();
    std::fill_n(output, matrix.rows(), -kInfinity);
    for (const int32_t row : std::span(op.rows + op.starts[t], op.rows + op.starts[t + 1])) {
      output[row] = RowOutput(linear, row, PrecisionOf(t, linear.coarse_tokens), input.data());
    }
  }
}

template <>
void Run(const RescoreOp& op) {
  const LinearOp& linear = op.linear;
  const int rows = static_cast<int>(linear.output_width());
  for (int t = 0; t < linear.tokens; ++t) {
    const std::vector<float> input = NormedInput(linear, t);
    const std::span logits(linear.output + int64_t{t} * rows, rows);
    const auto rescore = [&](int row) {
      if (logits[row] == -kInfinity) return -kInfinity;
      ++*op.rows_read;
      return RowOutput(linear, row, Precision::kFull, input.data());
    };
    float threshold = kInfinity;
    for (const int32_t row : Best(logits, std::min(TopKOf(op.requests[t].settings), rows))) {
      logits[row] = rescore(row);
      threshold = std::min(threshold, logits[row]);
    }
    for (int row = 0; row < rows; ++row) {
      const bool loses =
          logits[row] < threshold && logits[row] + MostAboveScan(op, row, input.data()) < threshold;
      logits[row] = loses ? -kInfinity : rescore(row);
    }
  }
}

}  // namespace bitsift::reference
