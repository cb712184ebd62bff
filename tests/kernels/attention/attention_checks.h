// Comparisons with the reference, for tests that open a back end with options of their own.
#pragma once

#include "tests/kernels/backend_suite.h"

namespace bitsift {

// Wide heads, shared caches, sinks, and the other options of AttentionOp.
void CheckAttentionOptions(Backend& backend, KvType type);
void CheckLatentCases(Backend& backend, Arithmetic arithmetic);

}  // namespace bitsift
