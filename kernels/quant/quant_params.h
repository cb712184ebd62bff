#pragma once

#include <cstddef>

#include "kernels/quant/codec.h"

namespace bitsift {

// A group's quantization parameters: its scale, and its zero point or offset. They turn the values
// of its codes into weights, and each step rounds as the formats' own decoders do. An absent addend
// is -0, since adding -0 changes no number, not even -0.
struct QuantParams {
  // Where a row's numbers for one group are stored. They need no alignment, and those that the
  // format lacks are not read.
  struct Places {
    const std::byte* scale;
    const std::byte* shift;
    const std::byte* span_scale;
    const std::byte* span_offset;
  };

  static QuantParams Read(QuantFormat format, const Places& places);

  float Apply(float value) const { return (value + lift) * scale + offset; }

  float scale = 1;
  float lift = -0.0F;  // the codec's own zero point, minus the group's
  float offset = -0.0F;
};

}  // namespace bitsift
