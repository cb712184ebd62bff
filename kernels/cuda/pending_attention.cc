// Operations that this back end cannot run yet. No family uses them.

#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {

template <>
void Plan(const Device& /*device*/, const LatentAttentionOp& /*op*/, ScratchSizes& /*sizes*/) {}
template <>
void Run(Device& /*device*/, const LatentAttentionOp& /*op*/) {
  CHECK(false);
}

}  // namespace bitsift::gpu
