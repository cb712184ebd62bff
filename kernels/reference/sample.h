#pragma once

#include "kernels/operations.h"

namespace bitsift {

// One row of a SampleOp, by a full sort.
SampleResult ReferenceSample(const SampleOp& op, int row);

}  // namespace bitsift
