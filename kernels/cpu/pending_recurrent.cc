// Operations that this back end cannot run yet. No family uses them.

#include "kernels/cpu/device.h"

namespace bitsift::cpu {

template <>
void Plan(const Device& /*device*/, const CausalConvOp& /*op*/, ScratchSizes& /*sizes*/) {}
template <>
void Run(Device& /*device*/, const CausalConvOp& /*op*/) {
  CHECK(false);
}

template <>
void Plan(const Device& /*device*/, const RecurrenceOp& /*op*/, ScratchSizes& /*sizes*/) {}
template <>
void Run(Device& /*device*/, const RecurrenceOp& /*op*/) {
  CHECK(false);
}

template <>
void Plan(const Device& /*device*/, const GateOp& /*op*/, ScratchSizes& /*sizes*/) {}
template <>
void Run(Device& /*device*/, const GateOp& /*op*/) {
  CHECK(false);
}

template <>
void Plan(const Device& /*device*/, const GatedNormOp& /*op*/, ScratchSizes& /*sizes*/) {}
template <>
void Run(Device& /*device*/, const GatedNormOp& /*op*/) {
  CHECK(false);
}

}  // namespace bitsift::cpu
