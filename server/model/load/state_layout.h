// Divides a model's blocks into state groups whose pages are all of one size, so that every group
// can draw on one pool, and no split of the memory between them is fixed at load.
//
// A page belongs to one group at a time. It holds 16 positions of each of that group's blocks, or a
// part of one sequence's recurrent state. With ten full-attention layers and fifty with a window,
// there are one full group and five window groups, of ten blocks each.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/model/run/step.h"

namespace bitsift::model {

// What a layer keeps. It has at most one of the two sizes.
struct LayerState {
  int window = 0;
  int64_t page_bytes = 0;
  int64_t recurrent_floats = 0;  // a multiple of kStateFrame
};

struct StateLayout {
  struct Place {
    int group = 0;
    int64_t offset = 0;  // in bytes within a page, or in floats within a recurrent state
    int64_t bytes = 0;   // of the page; 0 for a recurrent state
  };

  std::vector<StateSpec> groups;
  std::vector<Place> places;  // for each layer
  int64_t page_bytes = 0;
  int page_floats = 0;  // of a recurrent state, that a page holds
  // Whether all groups cut their pages at the same offsets. The pool is then an array of each
  // piece, and not one of whole pages, which keeps what a kernel reads close together.
  bool in_lanes = false;
};

// A group with less than a page's worth of blocks wastes the rest. More and smaller groups waste
// less, but each has a page table for the host to keep. This takes the fewest groups that waste
// little, both for a whole context and for short sequences. A window that covers the whole context
// counts as full attention.
StateLayout LayOutState(std::span<const LayerState> layers, int context);

}  // namespace bitsift::model
