// How far the logits of a scan may be from those of the whole head.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {

namespace {

// One token's sums over the groups of a panel, weighted by its rows' scales.
struct RowSums {
  Strip squares;
  Strip dithers;
};

template <int Tokens>
std::array<RowSums, Tokens> SumOverGroups(const BoundWork* works, int64_t panel) {
  constexpr int kAhead = 4096;
  const PanelMatrix& matrix = *works->matrix;
  const std::byte* scales = matrix.scale_packs + panel * matrix.scale_layout.pack_bytes;
  std::array<RowSums, Tokens> sums{};
  for (int group = 0; group < matrix.scale_layout.groups;
       ++group, scales += matrix.scale_layout.group_bytes) {
    FetchToL2(scales + kAhead);
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats scale = LoadF16(scales + sizeof(uint16_t) * kLanes * v);
#pragma GCC unroll 2
      for (int t = 0; t < Tokens; ++t) {
        const GroupSums& inputs = works[t].groups[group];
        sums[t].squares[v] = MulAdd(scale * scale, Splat(inputs.squares), sums[t].squares[v]);
        sums[t].dithers[v] = MulAdd(scale, Splat(inputs.dither), sums[t].dithers[v]);
      }
    }
  }
  return sums;
}

PanelBound BoundOf(const BoundWork& work, int64_t panel, const RowSums& sums) {
  const PanelMatrix& matrix = *work.matrix;
  const Floats infinity = Splat(-kMinusInfinity);
  Floats best = -infinity;
  Floats reach = -infinity;
  for (int v = 0; v < kStripVectors; ++v) {
    const int64_t row = panel * kStrip + int64_t{v} * kLanes;
    Floats roots;
    for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(sums.squares[v][lane]);
    const Floats factors = Load(matrix.row_factors + row) * work.scale;
    const Floats bound = Abs(factors) * work.error_bound;
    const Floats coarse = MulAdd(sums.dithers[v], factors,
                                 LoadUpTo(work.outputs + row, matrix.rows - row, kMinusInfinity));
    const Floats highest = MulAdd(roots, bound, coarse);
    best = Max(best, coarse < infinity ? coarse : infinity);
    reach = Max(reach, highest < infinity ? highest : infinity);
  }
  return {MaxOfLanes(best), MaxOfLanes(reach)};
}

}  // namespace

[[gnu::flatten]] void BoundPanel(const BoundWork* works, int tokens, int64_t panel) {
  // One token's sums alone are too few to hide the latency of their additions.
  constexpr int kTogether = 2;
  for (; tokens > 0; tokens -= kTogether, works += kTogether) {
    WithConstant<kTogether>(tokens, [&]<int Tokens> {
      const auto sums = SumOverGroups<Tokens>(works, panel);
#pragma GCC unroll 2
      for (int t = 0; t < Tokens; ++t) works[t].bounds[panel] = BoundOf(works[t], panel, sums[t]);
    });
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
