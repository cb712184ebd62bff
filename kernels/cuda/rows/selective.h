// The selective LM head, for a list of operations in which the rescoring follows its scan.
#pragma once

#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {

// Whether the epilogue of `scan` can pick the leaders for `rescore`, which is the next operation.
bool CanPickLeaders(const Device& device, const LinearOp& scan, const RescoreOp& rescore);
void RunPickingLeaders(Device& device, const LinearOp& scan, const RescoreOp& rescore);

}  // namespace bitsift::gpu
