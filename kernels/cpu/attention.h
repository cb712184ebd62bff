// Attention to a cache, for the operations that are built on it.
#pragma once

#include "kernels/cpu/device.h"

namespace bitsift::cpu {

void PlanAttention(const Device& device, const AttentionWork& work, ScratchSizes& sizes);

// The queries have been normed and rotated, and the cache has been written.
void AttendToCache(Device& device, const AttentionWork& work);

}  // namespace bitsift::cpu
