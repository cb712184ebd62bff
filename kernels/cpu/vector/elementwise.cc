#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {

void AddNormed(const AddNormedOp& op, int token) {
  float* input = op.input + token * op.width;
  float* output = op.output + token * op.width;
  Normalize(op.norm, input, op.width, input);
  for (int64_t i = 0; i < op.width; i += kLanes) {
    const int64_t left = op.width - i;
    StoreUpTo(LoadUpTo(output + i, left) + LoadUpTo(input + i, left), output + i, left);
  }
}

void SoftCap(const SoftCapOp& op) {
  for (int64_t i = 0; i < op.count; i += kLanes) {
    const Floats x = LoadUpTo(op.values + i, op.count - i);
    StoreUpTo(Abs(x) == -kMinusInfinity ? x : Capped(x, op.cap), op.values + i, op.count - i);
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
