#include "kernels/cuda/weights/wide_scales.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/quant/float_formats.h"

namespace bitsift::gpu {
namespace {

bool HasWideScales(QuantFormat format) {
  return IsQuantized(format.codec) &&
         (format.scale_type == ScaleType::kF32 || format.scale_type == ScaleType::kBf16);
}

float ScaleOf(const QuantMatrix& source, int64_t row, int64_t group) {
  return source.format().scale_type == ScaleType::kF32 ? source.scales<float>(row)[group]
                                                       : Bf16ToFloat(source.scales(row)[group]);
}

// The power of two that brings a row's scales within [-1, 1].
float PowerOf(const QuantMatrix& source, int64_t row) {
  float largest = 0;
  for (int64_t group = 0; group < source.groups(); ++group)
    largest = std::max(largest, std::abs(ScaleOf(source, row, group)));
  return std::ldexp(1.0F, std::clamp(std::ilogb(largest), -100, 126) + 1);
}

bool FitsF16(const QuantMatrix* source) {
  for (int64_t row = 0; row < source->rows(); ++row) {
    const float power = PowerOf(*source, row);
    for (int64_t group = 0; group < source->groups(); ++group) {
      const float scale = ScaleOf(*source, row, group);
      if (F16ToFloat(FloatToF16(scale / power)) * power != scale) return false;
    }
  }
  return true;
}

void StoreScale(float scale, ScaleType type, std::byte* to) {
  if (type == ScaleType::kF32) {
    std::memcpy(to, &scale, sizeof scale);
    return;
  }
  const uint16_t bits = type == ScaleType::kF16 ? FloatToF16(scale) : FloatToBf16(scale);
  std::memcpy(to, &bits, sizeof bits);
}

}  // namespace

QuantFormat NarrowestFormat(std::span<const QuantMatrix* const> slices) {
  QuantFormat format = slices[0]->format();
  if (HasWideScales(format) && std::ranges::all_of(slices, FitsF16))
    format.scale_type = ScaleType::kF16;
  return format;
}

float WriteScales(const QuantMatrix& source, int64_t row, const ScaleLayout& layout,
                  std::byte* pack, int lane) {
  if (!HasWideScales(source.format())) {
    layout.WriteLane(source, row, pack, lane);
    return 1;
  }
  const QuantFormat format = layout.format;
  const ptrdiff_t scale_bytes = format.scale_bytes();
  const float power = PowerOf(source, row);
  for (int64_t group = 0; group * format.group_size < source.columns(); ++group) {
    const int64_t stored = group * format.group_size / source.format().group_size;
    std::byte* const start = pack + layout.GroupStart(group, 0);
    StoreScale(ScaleOf(source, row, stored) / power, format.scale_type, start + lane * scale_bytes);
    // Wide scales go with no other shift.
    if (format.shift == Shift::kZeroPoint)
      start[layout.lanes * scale_bytes + lane] = source.shifts<std::byte>(row)[stored];
  }
  return power;
}

}  // namespace bitsift::gpu
