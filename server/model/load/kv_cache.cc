#include "server/model/load/kv_cache.h"

#include <numeric>

#include "kernels/copies.h"

namespace bitsift::model {

absl::StatusOr<KvCache> KvCache::Create(Backend& backend, const StateLayout& layout, int64_t pages,
                                        std::span<const KvFormat> formats) {
  DCHECK(formats.size() == layout.places.size());
  std::vector<float> numbers;
  for (const KvFormat& format : formats) {
    numbers.insert(numbers.end(), format.means.begin(), format.means.end());
    numbers.insert(numbers.end(), format.scales.begin(), format.scales.end());
  }
  KvCache cache;
  ASSIGN_OR_RETURN(cache.smoothing_, CopyToDevice(backend, numbers));
  ASSIGN_OR_RETURN(cache.pages_, backend.Allocate(pages * layout.page_bytes()));
  std::vector<int64_t> lane_starts(layout.lane_bytes.size());
  std::exclusive_scan(layout.lane_bytes.begin(), layout.lane_bytes.end(), lane_starts.begin(),
                      int64_t{0});
  const float* means = As<float>(cache.smoothing_);
  for (size_t i = 0; i < formats.size(); ++i) {
    const auto [group, lane] = layout.places[i];
    const size_t channels = formats[i].means.size();
    StateView view{.pages = cache.pages_.get() + pages * lane_starts[lane],
                   .type = formats[i].type};
    if (channels > 0) view.smoothing = {means, means + channels};
    cache.blocks_.push_back({group, view});
    means += 2 * channels;
  }
  return cache;
}

StateView KvCache::ViewOf(int block, const StepInputs& inputs) const {
  StateView view = blocks_[block].view;
  view.batch = inputs.BatchOf(blocks_[block].group);
  return view;
}

}  // namespace bitsift::model
