// Receiving one file from the hub, and checking it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "base/progress.h"
#include "server/hub/client.h"

namespace bitsift {

// DATA_LOSS unless the file at `path` has the hash `etag`, and the length `size` if that is not 0.
// A mirror's ETag that does not look like a hash says nothing about the contents.
absl::Status CheckContents(const std::filesystem::path& path, const std::string& etag,
                           int64_t size);

// Makes `partial` hold all of `file`, checked and on disk, starting from what it has. After a
// failure it is left for the next try, unless it is damaged, which is DATA_LOSS.
absl::Status Download(HubClient& client, const RemoteFile& file,
                      const std::filesystem::path& partial, const Progress& progress);

// The task of which Download tells `progress`.
std::string DownloadTask(const RemoteFile& file);

// 0 if there is no such file.
int64_t FileSizeOrZero(const std::filesystem::path& path);

}  // namespace bitsift
