// The GEMM, for the operations that are built on it.
#pragma once

#include "kernels/cuda/linear/gemm.h"
#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {

// For the operations that hold a LinearOp, which their self-checks run too.
template <>
void Plan(const Device& device, const LinearOp& op, ScratchSizes& sizes);

template <>
void Run(Device& device, const LinearOp& op);

// The scratch memory of QueueOperands and RunGroupedGemm.
void PlanFusedGemm(const Queue& queue, int64_t tokens, int64_t columns, ScratchSizes& sizes);

inline std::span<float> OutputsOf(const LinearOp& op) {
  return {op.output, static_cast<size_t>(op.tokens * op.output_width())};
}

// The GEMMs that the operation is cut into.
std::vector<GemmCase> CasesOf(const Device& device, const LinearOp& op);

// The operation as one GEMM with its kernel, if it is not cut.
std::optional<Gemm> AsOneGemm(const Device& device, const LinearOp& op);

// Queues a GEMM whose kernel is not cuBLASLt.
void LaunchFused(const Device& device, const Gemm& gemm);

SplitKWorkspace WorkspaceOf(const Device& device);

// Queues the norm and the rounding of the operation's inputs, to the layout of the small-batch
// kernel.
Operands QueueOperands(const Device& device, const LinearOp& op);

// What a grouped GEMM has beyond a LinearOp and its passes. The fields are those of Gemm.
struct Grouping {
  std::optional<KernelChoice> choice;  // ChoosePassKernel's by default
  const float* ups = nullptr;
  Combination combine;
};

// For stacks of one format. The passes cover the operation's tokens.
void RunGroupedGemm(const Device& device, const LinearOp& op, Precision precision,
                    const Passes& passes, const Grouping& grouping = {});

// Whether `first` can leave its outputs as NarrowRows for `second`, which is the next operation.
bool CanHandOver(const Device& device, const LinearOp& first, const LinearOp& second);
void RunHandingOver(Device& device, const LinearOp& first, const LinearOp& second);

}  // namespace bitsift::gpu
