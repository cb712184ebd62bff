// Divides a model's blocks into state groups whose pages are all of one size, so that every group
// can draw on one pool, and no split of the memory between them is fixed at load.
//
// The memory is a list of lanes, each an array with an element for every page of the pool. A block
// uses one lane, and no other block of its group uses that lane. So a page belongs to one group at
// a time, and holds 16 positions of each of that group's blocks. With ten full-attention layers and
// fifty with a window, there are ten lanes, one full group and five window groups.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/model/run/step.h"

namespace bitsift::model {

struct BlockPages {
  int window = 0;
  int64_t page_bytes = 0;
};

struct StateLayout {
  struct Place {
    int group = 0;
    int lane = 0;
  };

  std::vector<StateSpec> groups;
  std::vector<int64_t> lane_bytes;  // of one page
  std::vector<Place> places;        // for each block

  int64_t page_bytes() const;
};

// A group with fewer blocks than there are lanes wastes the others. More and smaller groups waste
// less, but each has a page table for the host to keep. This takes the fewest groups that waste
// little, both for a whole context and for short sequences. A window that covers the whole context
// counts as full attention.
StateLayout LayOutState(std::span<const BlockPages> blocks, int context);

}  // namespace bitsift::model
