// Loading through the weight cache.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "base/progress.h"
#include "server/model/model.h"

namespace bitsift::weight_cache {
class Entry;
class WeightCache;
}  // namespace bitsift::weight_cache

namespace bitsift::model {

// While it lives, the models that this thread loads, and their drafters, quantize through `cache`,
// which may be null.
class WeightCacheScope {
 public:
  explicit WeightCacheScope(weight_cache::WeightCache* cache);
  WeightCacheScope(const WeightCacheScope&) = delete;
  WeightCacheScope& operator=(const WeightCacheScope&) = delete;
  ~WeightCacheScope();

  // Null if this thread has no cache.
  static weight_cache::Entry* OpenEntry(const std::filesystem::path& model,
                                        const WeightOptions& options);

 private:
  weight_cache::WeightCache* const outer_;
};

// Quantizes what a load would, with any MTP head, so that it reaches the cache. It holds one stack
// of matrices at a time.
absl::Status QuantizeAhead(const std::filesystem::path& model, const WeightOptions& options,
                           int threads, const Progress& progress);

}  // namespace bitsift::model
