// Turns a panel's terms into floats, a few blocks ahead of the kernels. So no kernel knows how
// scales and shifts are stored.
#pragma once

#include "kernels/cpu/vector/simd.h"

namespace bitsift::cpu::BITSIFT_ISA {

// A weight is number * scale + offset, for the number that a kernel makes of its code. The second
// halves are set only if the matrix has half groups.
struct BlockTerms {
  Floats scales[2][kStripVectors];
  Floats offsets[2][kStripVectors];
};

// How a kernel's numbers stand to the codec's values: value = step * (number + bias - zero). A
// matrix with shifts has zeros of its own.
struct Numbering {
  float step = 1;
  float zero = 0;
  float bias = 0;
};

class TermReader {
 public:
  // The panel is counted through all slices.
  TermReader(const PanelMatrix& matrix, int64_t panel, Numbering numbering)
      : bands_(matrix.terms),
        stream_(matrix.bands + panel * matrix.terms.pack_bytes),
        numbering_(numbering) {}

  // If not, every offset is zero.
  bool has_offsets() const {
    return bands_.format.shift != Shift::kNone || numbering_.bias != numbering_.zero;
  }

  // Those of the next `count` blocks.
  void Read(int64_t count, BlockTerms* terms);

 private:
  template <ScaleType Type, int Parts>
  void ReadAs(int64_t count, BlockTerms* terms);
  void ReadBlockScales(int64_t count, BlockTerms* terms);

  const ScaleLayout& bands_;
  const std::byte* stream_;
  const std::byte* span_ = nullptr;
  Numbering numbering_;
  int64_t column_ = 0;
  int64_t group_end_ = 0;
  Strip scales_{};
  Strip offsets_{};
};

}  // namespace bitsift::cpu::BITSIFT_ISA
