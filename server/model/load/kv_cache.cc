#include "server/model/load/kv_cache.h"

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
  ASSIGN_OR_RETURN(cache.pages_, backend.Allocate(pages * layout.page_bytes));
  std::byte* const pool = cache.pages_.get();
  const float* means = As<float>(cache.smoothing_);
  for (size_t i = 0; i < formats.size(); ++i) {
    const auto [group, offset, bytes] = layout.places[i];
    StateView view{.type = formats[i].type};
    if (const int state_pages = layout.groups[group].recurrent_pages; state_pages > 0) {
      view.recurrent = {pool, layout.page_bytes, layout.page_floats, state_pages,
                        static_cast<int>(offset)};
    } else if (layout.in_lanes) {
      view.pages = pool + pages * offset;
    } else {
      view.pages = pool + offset;
      view.page_gap = layout.page_bytes - bytes;
    }
    const size_t channels = formats[i].means.size();
    if (channels > 0) view.smoothing = {means, means + channels};
    cache.layers_.push_back({group, view});
    means += 2 * channels;
  }
  return cache;
}

StateView KvCache::ViewOf(int layer, const StepInputs& inputs) const {
  StateView view = layers_[layer].view;
  view.batch = inputs.BatchOf(layers_[layer].group);
  return view;
}

}  // namespace bitsift::model
