// Lets a test make the blocks of a team give up on each other, which an idle GPU never does.
#pragma once

#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu::sampling {

// How often a block polls for the rest of its team before it takes over the shares of those that
// have not started. It only has to outlast a launch's own spread.
inline constexpr int kPatience = 1024;

// Run, with another patience.
void RunWithPatience(Device& device, const SampleOp& op, int patience);
void RunWithPatience(Device& device, const ShortlistOp& op, int patience);

}  // namespace bitsift::gpu::sampling
