#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

// weights * input + bias, for each token and for the rows of all the matrices.
std::vector<std::vector<double>> Project(const LinearOp& op) {
  std::vector<std::vector<float>> inputs(op.tokens);
  for (int t = 0; t < op.tokens; ++t) inputs[t] = NormedInput(op, t);
  std::vector<std::vector<double>> sums(op.tokens);
  int64_t rows_done = 0;
  for (const Weights* matrix : op.weights) {
    for (int64_t row = 0; row < matrix->rows(); ++row, ++rows_done) {
      const float bias = op.bias != nullptr ? op.bias[rows_done] : 0;
      std::vector<float> weights;
      for (int t = 0; t < op.tokens; ++t) {
        if (t == 0 || t == op.coarse_tokens)
          weights = RowOf(*matrix, 0, row, PrecisionOf(t, op.coarse_tokens));
        sums[t].push_back(Dot(weights, inputs[t].data()) + bias);
      }
    }
  }
  return sums;
}

}  // namespace

std::vector<float> NormedInput(const LinearOp& op, int token) {
  const float* row =
      op.input + (op.input_rows != nullptr ? op.input_rows[token] : token) * op.columns();
  std::vector<float> input(row, row + op.columns());
  Normalize(op.norm, input);
  return input;
}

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

std::vector<float> Multiply(const Weights& stack, int slice, std::span<const float> input,
                            Precision precision, const float* bias) {
  std::vector<float> output(stack.rows());
  for (int64_t row = 0; row < stack.rows(); ++row) {
    output[row] =
        Dot(RowOf(stack, slice, row, precision), input.data()) + (bias != nullptr ? bias[row] : 0);
  }
  return output;
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double Softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double Activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kReluSquared: return x < 0 ? 0 : x * x;
    case Activation::kClampedSwiglu:
      x = std::min<double>(x, kSwigluLimit);
      return x * Sigmoid(kSwigluAlpha * x);
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::kNone: break;
  }
  return x;
}

double GatedUnit(Activation activation, double gate, double up) {
  if (activation == Activation::kClampedSwiglu)
    up = std::clamp<double>(up, -kSwigluLimit, kSwigluLimit) + 1;
  return Activate(activation, gate) * up;
}

template <>
void Run(const LinearOp& op) {
  const int64_t width = op.output_width();
  float* output = op.output;
  for (const std::vector<double>& sums : Project(op)) {
    for (int64_t i = 0; i < width; ++i, ++output) {
      const double value = op.scale * (op.gated ? GatedUnit(op.activation, sums[i], sums[width + i])
                                                : Activate(op.activation, sums[i]));
      *output = op.accumulate ? *output + value : value;
    }
  }
}

}  // namespace bitsift::reference
