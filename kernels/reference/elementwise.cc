#include <cmath>

#include "kernels/reference/reference.h"

namespace bitsift::reference {

double Capped(double x, double cap) { return std::isinf(x) ? x : cap * std::tanh(x / cap); }

void AddNormed(const AddNormedOp& op) {
  for (int token = 0; token < op.tokens; ++token) {
    Normalize(op.norm, std::span(op.input + token * op.width, op.width));
  }
  for (int64_t i = 0; i < op.tokens * op.width; ++i) op.output[i] += op.input[i];
}

void SoftCap(const SoftCapOp& op) {
  for (float& value : std::span(op.values, op.count)) value = Capped(value, op.cap);
}

}  // namespace bitsift::reference
