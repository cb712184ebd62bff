// Operations that decode only chosen rows or slices of their weights.
#pragma once

#include "kernels/cuda/linear/product.h"

namespace bitsift::gpu {

void LaunchGatherRows(const Queue& queue, const GatherRowsOp& op);
void LaunchDequantize(const Queue& queue, const DequantizeOp& op);

// `operands` are those of all the operation's tokens.
void LaunchChosenRows(const Queue& queue, const ChosenRowsOp& op, const Operands& operands);
void LaunchRescore(const Queue& queue, const RescoreOp& op, const Operands& operands);

}  // namespace bitsift::gpu
