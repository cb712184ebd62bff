#include <cmath>

#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

std::vector<float> Multiply(const Weights& stack, int slice, const std::vector<float>& input,
                            Precision precision) {
  std::vector<float> output(stack.rows());
  for (int64_t row = 0; row < stack.rows(); ++row) {
    output[row] = Dot(RowOf(stack, slice, row, precision), input.data());
  }
  return output;
}

}  // namespace

template <>
void Run(const RouteOp& op) {
  const Routes& routes = op.routes;
  for (int64_t token = 0; token < op.tokens; ++token) {
    const std::span<const float> logits(op.logits + token * op.experts, op.experts);
    const std::vector<int32_t> ranked = Best(logits, op.experts);
    const auto share = [&](int rank) {
      return std::exp(double{logits[ranked[rank]]} - logits[ranked[0]]);
    };
    double total = 0;
    for (int i = 0; i < (op.renormalize ? routes.choices : op.experts); ++i) total += share(i);
    for (int i = 0; i < routes.choices; ++i) {
      routes.experts[token * routes.choices + i] = ranked[i];
      routes.weights[token * routes.choices + i] = share(i) / total;
    }
  }
}

template <>
void Run(const ExpertsOp& op) {
  const int64_t width = op.weights.gate->columns();
  for (int64_t token = 0; token < op.tokens; ++token) {
    const Precision precision = PrecisionOf(token, op.coarse_tokens);
    float* residual = op.residual + token * width;
    std::vector<float> input(residual, residual + width);
    Normalize(op.norm, input);
    for (int64_t i = token * op.routes.choices; i < (token + 1) * op.routes.choices; ++i) {
      const int expert = op.routes.experts[i];
      const std::vector<float> gates = Multiply(*op.weights.gate, expert, input, precision);
      std::vector<float> hidden = Multiply(*op.weights.up, expert, input, precision);
      for (size_t j = 0; j < hidden.size(); ++j) hidden[j] *= Activate(op.activation, gates[j]);
      const std::vector<float> output = Multiply(*op.weights.down, expert, hidden, precision);
      for (int64_t j = 0; j < width; ++j)
        residual[j] += op.scale * op.routes.weights[i] * output[j];
    }
  }
}

}  // namespace bitsift::reference
