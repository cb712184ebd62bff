#pragma once

#include <cstddef>

#include "kernels/quant/codec.h"

namespace bitsift {

// What turns the values of a group's codes into weights. Each step rounds as the formats' own
// decoders do. A term that is absent is -0, since adding that changes no number, not even -0.
struct GroupTerms {
  // Where a row's numbers for one group are stored. They need no alignment, and those that the
  // format lacks are not read.
  struct Places {
    const std::byte* scale;
    const std::byte* shift;
    const std::byte* span_scale;
    const std::byte* span_offset;
  };

  static GroupTerms Read(QuantFormat format, const Places& places);

  float Apply(float value) const { return (value + lift) * scale + offset; }

  float scale = 1;
  float lift = -0.0F;  // from the codec's own zero to the group's
  float offset = -0.0F;
};

}  // namespace bitsift
