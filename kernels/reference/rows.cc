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
void Run(const AddNormedOp& op) {
  for (int token = 0; token < op.tokens; ++token) {
    Normalize(op.norm, std::span(op.input + token * op.width, op.width));
  }
  for (int64_t i = 0; i < op.tokens * op.width; ++i) op.output[i] += op.input[i];
}

template <>
void Run(const SoftCapOp& op) {
  for (float& value : std::span(op.values, op.count)) value = Capped(value, op.cap);
}

}  // namespace bitsift::reference
