// Listing and removing the models in the hub cache, whichever program downloaded them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace bitsift::hub {

struct DownloadedModel {
  std::string repository;
  std::filesystem::path folder;
  std::vector<std::string> commits;
  int64_t bytes = 0;     // of all its files, partial and shared ones too
  absl::Time last_used;  // as far as the file system keeps times of access
};

// In the order of their names. `root` is the cache, as in HubSettings.
std::vector<DownloadedModel> ListDownloads(const std::filesystem::path& root);

struct RemovedBytes {
  int64_t freed = 0;
  // Of files that stay in huggingface_hub's store of blobs for all models, until it prunes that.
  int64_t shared = 0;
};

// Some of one repository's part of the cache.
class DownloadSelection {
 public:
  // A name with no tag and no "@" selects the whole repository. A revision narrows that to one
  // snapshot, and a tag to one GGUF model. INVALID_ARGUMENT if `model` is no hub name.
  static absl::StatusOr<DownloadSelection> Of(const std::filesystem::path& root,
                                              const std::string& model);

  // Whether this folder or GGUF file is selected. Its folders must be canonical.
  bool Covers(const std::filesystem::path& model) const;

  // Removes what is selected, with the blobs that nothing else links to. It follows no link, and
  // refuses while any program downloads to the repository. An interrupted removal leaves what looks
  // like an interrupted download. NOT_FOUND if nothing is selected.
  absl::StatusOr<RemovedBytes> Remove() const;

 private:
  std::filesystem::path folder_;  // of the repository
  std::filesystem::path locks_;
  std::vector<std::filesystem::path> paths_;  // in the order of their removal
};

}  // namespace bitsift::hub
