// Operations that this back end cannot run yet. No family uses them.

#include "kernels/cpu/device.h"

namespace bitsift::cpu {

template <>
void Plan(const Device& /*device*/, const LatentAttentionOp& /*op*/, ScratchSizes& /*sizes*/) {}
template <>
void Run(Device& /*device*/, const LatentAttentionOp& /*op*/) {
  CHECK(false);
}

}  // namespace bitsift::cpu
