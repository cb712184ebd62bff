#include <cmath>

#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {

double Capped(double x, double cap) { return std::isinf(x) ? x : cap * std::tanh(x / cap); }

template <>
void Run(const GatherRowsOp& op) {
  float* output = op.output;
  for (int i = 0; i < op.count; ++i) {
    for (const float value : RowOf(*op.table, 0, op.indexes[i], PrecisionOf(i, op.coarse_count))) {
      *output = op.accumulate ? *output + op.scale * value : op.scale * value;
      ++output;
    }
  }
}

template <>
void Run(const DequantizeOp& op) {
  CountRejected(op);
  const int64_t rows = op.stack->rows();
  for (int i = 0; i < op.count; ++i) {
    if (!IsSlice(*op.stack, op.indexes[i])) continue;
    for (int64_t row = 0; row < rows; ++row) {
      StoreDequantized(op, (i * rows + row) * op.stack->columns(),
                       RowOf(*op.stack, op.indexes[i], row, Precision::kFull));
    }
  }
}

template <>
void Run(const KeepRowsOp& op) {
  for (int64_t i = 0; i < op.count * op.width; ++i)
    op.values[i] = op.values[op.indexes[i / op.width] * op.width + i % op.width];
}

template <>
void Run(const CopyRowsOp& op) {
  for (int i = 0; i < op.count; ++i) {
    if (op.Target(i) != nullptr) std::copy_n(op.Source(i), op.width, op.Target(i));
  }
}

template <>
void Run(const AddNormedOp& op) {
  for (int token = 0; token < op.tokens; ++token) {
    Normalize(op.norm, std::span(op.input + token * op.width, op.width));
  }
  for (int64_t i = 0; i < op.tokens * op.width; ++i)
    op.output[i] = op.accumulate ? op.output[i] + op.input[i] : op.input[i];
}

template <>
void Run(const GateOp& op) {
  for (int64_t token = 0; token < op.tokens; ++token) {
    for (int64_t i = 0; i < op.width; ++i) {
      double gate = op.gates[token * op.gate_stride + i / op.span];
      if (op.function == GateFunction::kSigmoid) gate = Sigmoid(gate);
      if (op.function == GateFunction::kSoftplus) gate = Softplus(gate);
      op.values[token * op.width + i] *= gate;
    }
  }
}

template <>
void Run(const GatedNormOp& op) {
  for (int64_t token = 0; token < op.tokens; ++token) {
    for (int64_t first = 0; first < op.width; first += op.group) {
      const std::span values(op.values + token * op.width + first, op.group);
      const float* gates = op.gates + token * op.gate_stride + first;
      Norm norm = op.norm;
      if (!op.shares_weights) norm.weight += first;
      if (!op.gates_first) Normalize(norm, values);
      for (int64_t i = 0; i < op.group; ++i) values[i] *= Activate(Activation::kSilu, gates[i]);
      if (op.gates_first) Normalize(norm, values);
    }
  }
}

template <>
void Run(const SoftCapOp& op) {
  for (float& value : std::span(op.values, op.count)) value = Capped(value, op.cap);
}

}  // namespace bitsift::reference
