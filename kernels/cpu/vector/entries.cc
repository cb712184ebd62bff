#include "kernels/cpu/vector/entries.h"

#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {

static_assert(kStrip <= kMostPanelRows);

extern const Kernels kKernels = {
    .panel_rows = kStrip,
    .prepare_input = PrepareInput,
    .multiply = Multiply,
    .multiply_integers = MultiplyIntegers,
    .bound_panel = BoundPanel,
    .kv_page_bytes = KvPageBytes,
    .prepare_heads = PrepareHeads,
    .attend = Attend,
    .merge_partials = MergePartials,
    .latent_page_bytes = LatentPageBytes,
    .prepare_latent = PrepareLatent,
    .add_normed = AddNormed,
    .soft_cap = SoftCap,
    .shortlist = Shortlist,
    .logprobs = Logprobs,
    .sample = Sample,
    .gate = Gate,
    .gated_norm = GatedNorm,
    .convolve_start = ConvolveStart,
    .convolve_later = ConvolveLater,
    .recur = Recur,
};

}  // namespace bitsift::cpu::BITSIFT_ISA
