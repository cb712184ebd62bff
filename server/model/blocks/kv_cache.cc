#include "server/model/blocks/kv_cache.h"

#include <numeric>

#include "kernels/copies.h"

namespace bitsift {

absl::StatusOr<KvCache> KvCache::Create(Backend& backend, const MemoryPlan& plan,
                                        std::span<const KvFormat> formats) {
  std::vector<float> numbers;
  for (const KvFormat& format : formats) {
    numbers.insert(numbers.end(), format.means.begin(), format.means.end());
    numbers.insert(numbers.end(), format.scales.begin(), format.scales.end());
  }
  KvCache cache;
  ASSIGN_OR_RETURN(cache.smoothing_, CopyToDevice(backend, numbers));
  ASSIGN_OR_RETURN(cache.pages_, backend.Allocate(std::reduce(plan.layer_caches.begin(),
                                                              plan.layer_caches.end())));
  std::byte* pages = cache.pages_.get();
  const float* means = As<float>(cache.smoothing_);
  for (size_t i = 0; i < formats.size(); ++i) {
    const size_t channels = formats[i].means.size();
    cache.layers_.push_back(
        {pages, formats[i].type,
         channels > 0 ? KeySmoothing{means, means + channels} : KeySmoothing{}});
    pages += plan.layer_caches[i];
    means += 2 * channels;
  }
  return cache;
}

}  // namespace bitsift
