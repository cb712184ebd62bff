// How far the logits of a scan may be from those of the whole head.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {

[[gnu::flatten]] PanelBound BoundPanel(const BoundWork& work, int64_t panel) {
  constexpr int kAhead = 4096;
  const PanelMatrix& matrix = *work.matrix;
  const std::byte* scales = matrix.scale_packs + panel * matrix.scale_layout.pack_bytes;
  Strip sums{};
  Strip dithers{};
  for (int group = 0; group < matrix.scale_layout.groups;
       ++group, scales += matrix.scale_layout.group_bytes) {
    FetchToL2(scales + kAhead);
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats scale = LoadF16(scales + sizeof(uint16_t) * kLanes * v);
      sums[v] = MulAdd(scale * scale, Splat(work.groups[group].squares), sums[v]);
      dithers[v] = MulAdd(scale, Splat(work.groups[group].dither), dithers[v]);
    }
  }

  const Floats infinity = Splat(-kMinusInfinity);
  Floats best = -infinity;
  Floats reach = -infinity;
  for (int v = 0; v < kStripVectors; ++v) {
    const int64_t row = panel * kStrip + int64_t{v} * kLanes;
    Floats roots;
    for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(sums[v][lane]);
    const Floats factors = Load(matrix.row_factors + row) * work.scale;
    const Floats bound = Abs(factors) * work.error_bound;
    const Floats coarse = MulAdd(dithers[v], factors,
                                 LoadUpTo(work.outputs + row, matrix.rows - row, kMinusInfinity));
    const Floats highest = MulAdd(roots, bound, coarse);
    best = Max(best, coarse < infinity ? coarse : infinity);
    reach = Max(reach, highest < infinity ? highest : infinity);
  }
  return {MaxOfLanes(best), MaxOfLanes(reach)};
}

}  // namespace bitsift::cpu::BITSIFT_ISA
