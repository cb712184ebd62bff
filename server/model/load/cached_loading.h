// Loading through the weight cache.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "base/progress.h"
#include "server/model/model.h"

namespace bitsift::weight_cache {
class Entry;
}  // namespace bitsift::weight_cache

namespace bitsift::model {

// Null if the options have no cache.
weight_cache::Entry* OpenCacheEntry(const std::filesystem::path& model,
                                    const WeightOptions& options);

// Quantizes what a load would, with any MTP head, so that it reaches the cache. It holds one stack
// of matrices at a time.
absl::Status QuantizeAhead(const std::filesystem::path& model, const WeightOptions& options,
                           int threads, const Progress& progress);

}  // namespace bitsift::model
