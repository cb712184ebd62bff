// The GEMM, for the operations that are built on it.
#pragma once

#include "kernels/cuda/linear/gemm.h"
#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {

// For the operations that hold a LinearOp, which their self-checks run too.
template <>
void Plan(const Device& device, const LinearOp& op, ScratchSizes& sizes);

// The scratch memory of QueueOperands and RunGroupedGemm.
void PlanFusedGemm(const Queue& queue, int64_t tokens, int64_t columns, ScratchSizes& sizes);

// Queues the norm and the rounding of the operation's inputs, to the layout of the small-batch
// kernel.
Operands QueueOperands(const Device& device, const LinearOp& op);

// For stacks of one format. The passes cover the operation's tokens. `ups` is as in Gemm.
void RunGroupedGemm(const Device& device, const LinearOp& op, Precision precision,
                    const Passes& passes, const float* ups = nullptr);

}  // namespace bitsift::gpu
