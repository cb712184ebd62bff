// Operations that pass over activations once or twice, and read no matrix.
#pragma once

#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

void LaunchAddNormed(const Queue& queue, const AddNormedOp& op);
void LaunchSoftCap(const Queue& queue, const SoftCapOp& op);

}  // namespace bitsift::gpu
