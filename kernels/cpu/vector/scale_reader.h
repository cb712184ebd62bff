// Turns a panel's scales and zero points into floats, a few blocks ahead of the kernels. So no
// kernel knows how scales and shifts are stored.
#pragma once

#include "kernels/cpu/vector/simd.h"

namespace bitsift::cpu::BITSIFT_ISA {

// A weight is number * scale + offset, for the number that a kernel makes of its code. The second
// halves are set only if the matrix has half groups.
struct BlockParams {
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

class ScaleReader {
 public:
  // The panel is counted through all slices.
  ScaleReader(const PanelMatrix& matrix, int64_t panel, Numbering numbering)
      : layout_(matrix.scale_layout),
        stream_(matrix.scale_packs + panel * matrix.scale_layout.pack_bytes),
        numbering_(numbering) {}

  // False if every offset is zero.
  bool has_offsets() const {
    return layout_.format.shift != Shift::kNone || numbering_.bias != numbering_.zero;
  }

  // Reads the scales and offsets of the next `count` blocks.
  void Read(int64_t count, BlockParams* params);

 private:
  template <ScaleType Type, int Parts>
  void ReadAs(int64_t count, BlockParams* params);
  template <ScaleType Type>
  void ReadBlockScales(int64_t count, BlockParams* params);

  const ScaleLayout& layout_;
  const std::byte* stream_;
  const std::byte* span_ = nullptr;
  Numbering numbering_;
  int64_t column_ = 0;
  int64_t group_end_ = 0;
  Strip scales_{};
  Strip offsets_{};
};

}  // namespace bitsift::cpu::BITSIFT_ISA
