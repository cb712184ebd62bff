// What blocks keep of each sequence from step to step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernels/backend.h"
#include "kernels/quant/quant_matrix.h"

namespace bitsift::model {

// A convolution's latest inputs, and then any recurrence's matrices.
struct RecurrentSize {
  ConvShape convolution;
  RecurrenceShape recurrence;

  int64_t convolution_floats() const { return RoundUp(convolution.state_floats(), kStateFrame); }
  int64_t floats() const {
    return convolution_floats() + RoundUp(recurrence.state_floats(), kStateFrame);
  }
};

struct BlockState {
  std::variant<AttentionShape, LatentShape, RecurrentSize> shape;  // with any KV type
  int window = 0;  // only this many of the latest positions are read again; 0: all
  int layer = 0;   // DescribeState sets it

  // Of a page of keys and values, or of latents. 0 for a recurrent state, which has no such pages.
  int64_t PageBytes(const Backend& backend, KvType type) const;
};

// Latents are few already, and all heads depend on each, so they never have 8 bits.
constexpr KvType LatentKvType(KvType wanted) {
  return wanted == KvType::kF32 ? KvType::kF32 : KvType::kF16;
}

// Where a block's state is in one step.
struct StateView {
  Batch batch;  // with the page table of the block's state group
  std::byte* pages = nullptr;
  int64_t page_gap = 0;  // as in AttentionOp
  KvType type = KvType::kF16;
  KeySmoothing smoothing;
  RecurrentState recurrent;  // in place of all those, from the start of a RecurrentSize
};

}  // namespace bitsift::model
