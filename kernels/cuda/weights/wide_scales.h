// Scales of f32 or bf16. A power of two moves out of each row's, into its factor, so that kernels
// can scale in f16. If f16 then holds them all, they are kept as that. No weight changes.
#pragma once

#include <span>

#include "kernels/quant/scale_layout.h"

namespace bitsift::gpu {

// The slices' format, with f16 scales if those lose nothing.
QuantFormat NarrowestFormat(std::span<const QuantMatrix* const> slices);

// ScaleLayout::WriteLane, for a layout of that format. Returns what the scales were divided by.
float WriteScales(const QuantMatrix& source, int64_t row, const ScaleLayout& layout,
                  std::byte* pack, int lane);

}  // namespace bitsift::gpu
