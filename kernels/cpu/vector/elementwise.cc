#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {

void AddNormed(const AddNormedOp& op, int token) {
  float* input = op.input + token * op.width;
  float* output = op.output + token * op.width;
  if (!op.accumulate) return Normalize(op.norm, input, op.width, output);
  Normalize(op.norm, input, op.width, input);
  for (int64_t i = 0; i < op.width; i += kLanes) {
    const int64_t left = op.width - i;
    StoreUpTo(LoadUpTo(output + i, left) + LoadUpTo(input + i, left), output + i, left);
  }
}

void Gate(const GateOp& op, int token) {
  const float* gates = op.gates + token * op.gate_stride;
  float* values = op.values + token * op.width;
  const int64_t count = op.width / op.span;
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t left = count - first;
    Floats factors = LoadUpTo(gates + first, left);
    if (op.function == GateFunction::kSigmoid) factors = Sigmoid(factors);
    if (op.function == GateFunction::kSoftplus) factors = Softplus(factors);
    if (op.span == 1) {
      StoreUpTo(LoadUpTo(values + first, left) * factors, values + first, left);
      continue;
    }
    for (int lane = 0; lane < kLanes && lane < left; ++lane) {
      float* span = values + (first + lane) * op.span;
      for (int64_t i = 0; i < op.span; i += kLanes)
        StoreUpTo(LoadUpTo(span + i, op.span - i) * factors[lane], span + i, op.span - i);
    }
  }
}

void GatedNorm(const GatedNormOp& op, int token, int64_t first) {
  const float* gates = op.gates + token * op.gate_stride + first;
  float* values = op.values + token * op.width + first;
  Norm norm = op.norm;
  if (!op.shares_weights) norm.weight += first;
  if (!op.gates_first) Normalize(norm, values, op.group, values);
  for (int64_t i = 0; i < op.group; i += kLanes) {
    const int64_t left = op.group - i;
    StoreUpTo(LoadUpTo(values + i, left) * Silu(LoadUpTo(gates + i, left)), values + i, left);
  }
  if (op.gates_first) Normalize(norm, values, op.group, values);
}

void SoftCap(const SoftCapOp& op) {
  for (int64_t i = 0; i < op.count; i += kLanes) {
    const Floats x = LoadUpTo(op.values + i, op.count - i);
    StoreUpTo(Abs(x) == -kMinusInfinity ? x : Capped(x, op.cap), op.values + i, op.count - i);
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
