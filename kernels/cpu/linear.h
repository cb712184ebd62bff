// The GEMM, for the operations that are built on it.
#pragma once

#include <span>

#include "kernels/cpu/device.h"

namespace bitsift::cpu {

// Neighbouring tokens of a grouped GEMM that use the same slice of its matrices.
struct TokenGroup {
  int slice = 0;
  int first_token = 0;
  int tokens = 0;
  int coarse_tokens = 0;
};

// The scratch memory of Gemm and PrepareInputs: for one group of tokens, and for a group for each
// slice of stacks that have equal input maps.
void PlanGemm(const Device& device, const LinearOp& op, ScratchSizes& sizes);
void PlanGroupedGemm(const Device& device, int64_t tokens, int64_t columns, int groups,
                     ScratchSizes& sizes);

// The groups cover the operation's tokens, and stand in for its `coarse_tokens`. Its bias is
// [slices][all rows].
void Gemm(Device& device, const LinearOp& op, std::span<const TokenGroup> groups);

// Norms and rounds the inputs into scratch memory, where they stay until the next call. With
// `keep_floats`, the result has the inputs as floats too, whatever the codec.
LinearWork PrepareInputs(Device& device, const LinearOp& op, std::span<const TokenGroup> groups,
                         bool keep_floats = false);

}  // namespace bitsift::cpu
