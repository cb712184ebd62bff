// The commands that fill, list and empty the caches on disk: of downloads, and of quantized
// weights.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {

struct PullFlags {
  serving::LoadSettings model;  // only its name, weights, weight cache and threads
  bool json = false;
};

absl::Status RunPull(const PullFlags& flags);

struct CacheListFlags {
  bool json = false;
};

absl::Status RunCacheList(const CacheListFlags& flags);

struct CacheRemoveFlags {
  std::string model;
  bool keep_download = false;
  bool json = false;
};

absl::Status RunCacheRemove(const CacheRemoveFlags& flags);

}  // namespace bitsift::cli
