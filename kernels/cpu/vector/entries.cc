#include "kernels/cpu/vector/entries.h"

#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {

static_assert(kStrip <= kMostPanelRows);

extern const Kernels kKernels = {
    kStrip,        PrepareInput,  Multiply,      MultiplyIntegers, BoundPanel,    KvPageBytes,
    PrepareHeads,  Attend,        MergePartials, LatentPageBytes,  PrepareLatent, AddNormed,
    SoftCap,       Shortlist,     Logprobs,      Sample,           Gate,          GatedNorm,
    ConvolveStart, ConvolveLater, Recur};

}  // namespace bitsift::cpu::BITSIFT_ISA
