#include "server/model/load/state_layout.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "kernels/quant/quant_matrix.h"

namespace bitsift::model {
namespace {

constexpr int kMostGroups = 16;
constexpr double kTolerableWaste = 1.08;

// For each size of window, the page sizes of its layers.
using PagesByWindow = std::map<int, std::vector<int64_t>>;

// The largest page of the groups that these layers make, if they are dealt to them in turn.
int64_t LargestPage(std::span<const int64_t> layers, size_t groups) {
  std::vector<int64_t> pages(groups);
  for (size_t i = 0; i < layers.size(); ++i) pages[i % groups] += layers[i];
  return std::ranges::max(pages);
}

// The fewest groups whose pages have at most `most_bytes`, or else one for each layer.
StateLayout LayOutGroups(std::span<const LayerState> layers, const PagesByWindow& by_window,
                         int64_t most_bytes) {
  StateLayout layout{.places = std::vector<StateLayout::Place>(layers.size())};
  for (const auto& [window, sizes] : by_window) {
    size_t count = 1;
    while (count < sizes.size() && LargestPage(sizes, count) > most_bytes) ++count;
    std::vector<int64_t> filled(count);
    size_t dealt = 0;
    for (size_t i = 0; i < layers.size(); ++i) {
      if (layers[i].page_bytes == 0 || layers[i].window != window) continue;
      const size_t turn = dealt++ % count;
      layout.places[i] = {static_cast<int>(layout.groups.size() + turn), filled[turn],
                          layers[i].page_bytes};
      filled[turn] += layers[i].page_bytes;
    }
    layout.groups.insert(layout.groups.end(), count, StateSpec{window});
    layout.page_bytes = std::max(layout.page_bytes, std::ranges::max(filled));
  }
  return layout;
}

// The memory that a sequence takes, over what its layers need: for one page or for a whole context,
// whichever is worse.
double WasteOf(const StateLayout& layout, std::span<const LayerState> layers, int context) {
  double waste = 1;
  for (const int length : {1, context}) {
    double needed = 0;
    for (const LayerState& layer : layers)
      needed += static_cast<double>(layer.page_bytes * StateSpec{layer.window}.PagesToRun(length));
    const auto pages = static_cast<double>(PagesForContext(layout.groups, length));
    waste = std::max(waste, pages * static_cast<double>(layout.page_bytes) / needed);
  }
  return waste;
}

StateLayout LayOutPages(std::span<const LayerState> layers, int context) {
  PagesByWindow by_window;
  for (const LayerState& layer : layers) {
    if (layer.page_bytes > 0) by_window[layer.window].push_back(layer.page_bytes);
  }
  // From one group for each window, to ever smaller ones.
  std::set<int64_t, std::greater<>> page_sizes;
  for (const auto& [window, sizes] : by_window) {
    for (size_t count = 1; count <= std::min<size_t>(sizes.size(), kMostGroups); ++count)
      page_sizes.insert(LargestPage(sizes, count));
  }
  StateLayout best{.places = std::vector<StateLayout::Place>(layers.size())};
  double least_waste = 0;
  for (const int64_t most_bytes : page_sizes) {
    StateLayout layout = LayOutGroups(layers, by_window, most_bytes);
    if (!best.groups.empty() && std::ssize(layout.groups) > kMostGroups) break;
    const double waste = WasteOf(layout, layers, context);
    if (best.groups.empty() || waste < least_waste) {
      best = std::move(layout);
      least_waste = waste;
    }
    if (least_waste <= kTolerableWaste) break;
  }
  return best;
}

// A page holds whole frames of the state: as many as come nearest to its size.
void AddRecurrentGroup(std::span<const LayerState> layers, StateLayout& layout) {
  int64_t floats = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers[i].recurrent_floats == 0) continue;
    layout.places[i] = {static_cast<int>(layout.groups.size()), floats};
    floats += layers[i].recurrent_floats;
  }
  if (floats == 0) return;
  constexpr int64_t kFrameBytes = kStateFrame * sizeof(float);
  const int64_t frames =
      layout.groups.empty()
          ? floats / kStateFrame
          : std::max<int64_t>((layout.page_bytes + kFrameBytes / 2) / kFrameBytes, 1);
  layout.page_floats = static_cast<int>(frames * kStateFrame);
  layout.page_bytes = std::max(layout.page_bytes, frames * kFrameBytes);
  layout.groups.push_back(
      {.recurrent_pages = static_cast<int>(CeilDiv(floats, layout.page_floats))});
}

}  // namespace

StateLayout LayOutState(std::span<const LayerState> asked, int context) {
  std::vector<LayerState> layers(asked.begin(), asked.end());
  std::set<int64_t> sizes;
  for (LayerState& layer : layers) {
    if (layer.window >= context) layer.window = 0;
    if (layer.page_bytes > 0) sizes.insert(layer.page_bytes);
  }
  StateLayout layout = LayOutPages(layers, context);
  AddRecurrentGroup(layers, layout);
  layout.in_lanes = layout.page_floats == 0 && (layout.groups.size() == 1 || sizes.size() == 1);
  return layout;
}

}  // namespace bitsift::model
