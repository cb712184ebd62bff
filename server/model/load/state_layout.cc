#include "server/model/load/state_layout.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/quant/quant_matrix.h"

namespace bitsift::model {
namespace {

constexpr int kMostGroups = 16;
constexpr double kTolerableWaste = 1.08;

// The number of groups for each size of window.
using GroupCounts = std::map<int, int>;

// Kernels find a page at its index times its own size, so only blocks of one size share a lane.
StateLayout LayOutGroups(std::span<const BlockPages> blocks, const GroupCounts& counts) {
  StateLayout layout;
  std::map<int, int> first_groups;
  for (const auto& [window, count] : counts) {
    first_groups[window] = static_cast<int>(layout.groups.size());
    layout.groups.insert(layout.groups.end(), count, StateSpec{window});
  }
  // Blocks of one window and size are dealt to that window's groups in turn.
  std::map<std::pair<int, int64_t>, int> dealt;
  std::map<int64_t, std::vector<int>> lanes_by_size;
  for (const auto& [window, bytes] : blocks) {
    const int turn = dealt[{window, bytes}]++;
    const size_t round = turn / counts.at(window);
    std::vector<int>& lanes = lanes_by_size[bytes];
    if (round == lanes.size()) {
      lanes.push_back(static_cast<int>(layout.lane_bytes.size()));
      layout.lane_bytes.push_back(bytes);
    }
    layout.places.push_back({first_groups[window] + turn % counts.at(window), lanes[round]});
  }
  return layout;
}

// The memory that a sequence takes, over what its blocks need: for one page or for a whole context,
// whichever is worse.
double WasteOf(const StateLayout& layout, std::span<const BlockPages> blocks, int context) {
  double waste = 1;
  for (const int length : {1, context}) {
    double needed = 0;
    for (const auto& [window, bytes] : blocks) {
      const StateSpec alone{window};
      needed += static_cast<double>(bytes * PagesForContext({&alone, 1}, length));
    }
    const auto pages = static_cast<double>(PagesForContext(layout.groups, length));
    waste = std::max(waste, pages * static_cast<double>(layout.page_bytes()) / needed);
  }
  return waste;
}

}  // namespace

int64_t StateLayout::page_bytes() const {
  return std::reduce(lane_bytes.begin(), lane_bytes.end());
}

StateLayout LayOutState(std::span<const BlockPages> asked, int context) {
  std::vector<BlockPages> blocks(asked.begin(), asked.end());
  std::map<int, int> block_counts;
  for (BlockPages& block : blocks) {
    if (block.window >= context) block.window = 0;
    ++block_counts[block.window];
  }
  StateLayout best;
  double least_waste = 0;
  // From one group for each window, to ever smaller ones.
  for (auto most_blocks = std::ssize(blocks); most_blocks > 0; --most_blocks) {
    GroupCounts counts;
    for (const auto& [window, count] : block_counts) counts[window] = CeilDiv(count, most_blocks);
    StateLayout layout = LayOutGroups(blocks, counts);
    if (!best.groups.empty() && std::ssize(layout.groups) > kMostGroups) break;
    const double waste = WasteOf(layout, blocks, context);
    if (best.groups.empty() || waste < least_waste) {
      best = std::move(layout);
      least_waste = waste;
    }
    if (least_waste <= kTolerableWaste) break;
  }
  return best;
}

}  // namespace bitsift::model
