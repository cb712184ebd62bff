#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "base/progress.h"
#include "server/checkpoint/hub_client.h"

namespace bitsift {

// Where a file's contents go. Their folders must exist.
struct BlobPaths {
  std::filesystem::path whole;    // Appears only once it is checked and on disk.
  std::filesystem::path partial;  // What has come so far; the next try starts from its end.
  std::filesystem::path lock;     // Held with flock() by whoever writes the other two.
};

// Makes `paths.whole` hold `file`, unless it does already or another process gets there first.
absl::Status Download(const HubClient& client, const RemoteFile& file, const BlobPaths& paths,
                      const Progress& progress);

}  // namespace bitsift
