#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/host_backend.h"
#include "kernels/quant/float_formats.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

std::vector<float> NormedInput(const LinearOp& op, int token) {
  const float* row =
      op.input + (op.input_rows != nullptr ? op.input_rows[token] : token) * op.columns();
  std::vector<float> input(row, row + op.columns());
  Normalize(op.norm, input);
  return input;
}

// One output of an operation that has one matrix and no activation.
float RowOutput(const LinearOp& op, int64_t row, Precision precision, const float* input) {
  const float bias = op.bias != nullptr ? op.bias[row] : 0;
  return op.scale * (Dot(RowOf(*op.weights[0], 0, row, precision), input) + bias);
}

double CoarseErrorBound(const LinearOp& op, int64_t row, const float* input) {
  const QuantMatrix& matrix = SliceOf(*op.weights[0], 0);
  const InputMap& map = matrix.input_map();
  double squares = 0;
  for (int64_t column = 0; column < matrix.columns(); ++column) {
    const double scale = matrix.Terms(row, column / matrix.format().group_size).scale;
    const double term = scale * map.ScaleOf(column) * input[map.InputOf(column)];
    squares += term * term;
  }
  return kCoarseErrorBound * std::abs(op.scale * matrix.row_factor(row)) * std::sqrt(squares);
}

// weights * input + bias, for each token and for the rows of all the matrices.
std::vector<std::vector<double>> Project(const LinearOp& op) {
  std::vector<std::vector<float>> inputs(op.tokens);
  for (int t = 0; t < op.tokens; ++t) inputs[t] = NormedInput(op, t);
  std::vector<std::vector<double>> products(op.tokens);
  int64_t rows_done = 0;
  for (const Weights* matrix : op.weights) {
    for (int64_t row = 0; row < matrix->rows(); ++row, ++rows_done) {
      const float bias = op.bias != nullptr ? op.bias[rows_done] : 0;
      std::vector<float> weights;
      for (int t = 0; t < op.tokens; ++t) {
        if (t == 0 || t == op.coarse_tokens)
          weights = RowOf(*matrix, 0, row, PrecisionOf(t, op.coarse_tokens));
        products[t].push_back(Dot(weights, inputs[t].data()) + bias);
      }
    }
  }
  return products;
}

}  // namespace

double Dot(std::span<const float> a, const float* b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

void Normalize(const Norm& norm, std::span<float> values) {
  if (norm.kind == NormKind::kNone) return;
  const auto count = static_cast<double>(values.size());
  const double mean = norm.kind == NormKind::kLayer
                          ? std::accumulate(values.begin(), values.end(), 0.0) / count
                          : 0;
  double variance = 0;
  for (const float value : values) variance += (value - mean) * (value - mean) / count;
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = (values[i] - mean) / std::sqrt(variance + norm.epsilon) * norm.weight[i] +
                (norm.bias != nullptr ? norm.bias[i] : 0);
  }
}

double Activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::kNone: break;
  }
  return x;
}

void Linear(const LinearOp& op) {
  const int64_t width = op.output_width();
  float* output = op.output;
  for (const std::vector<double>& product : Project(op)) {
    for (int64_t i = 0; i < width; ++i, ++output) {
      const double value =
          op.scale * Activate(op.activation, product[i]) * (op.gated ? product[width + i] : 1);
      *output = op.accumulate ? *output + value : value;
    }
  }
}

void ChosenRows(const ChosenRowsOp& op) {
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

void Rescore(const RescoreOp& op) {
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
      const bool loses = logits[row] + CoarseErrorBound(linear, row, input.data()) < threshold;
      logits[row] = loses ? -kInfinity : rescore(row);
    }
  }
}

}  // namespace bitsift::reference
