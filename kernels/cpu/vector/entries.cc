#include "kernels/cpu/vector/entries.h"

#include "kernels/cpu/vector/simd.h"

namespace bitsift::cpu::BITSIFT_ISA {

extern const Kernels kKernels = {kStrip,       PrepareInput, Multiply,   KvPageBytes,
                                 PrepareHeads, Attend,       MergeParts, AddNormed,
                                 SoftCap,      Shortlist,    Logprobs,   Sample};

}  // namespace bitsift::cpu::BITSIFT_ISA
