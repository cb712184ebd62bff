// Resumable downloads of one file from the hub, with a check of its hash.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "base/progress.h"
#include "server/hub/client.h"

namespace bitsift::hub {

// DATA_LOSS unless the file at `path` has the hash `etag`, and the length `size` if that is not 0.
// A mirror's ETag that does not look like a hash says nothing about the contents.
absl::Status CheckContents(const std::filesystem::path& path, const std::string& etag,
                           int64_t size);

// Completes the download of `file` in `partial`, checks it and syncs it to disk. After a failure
// `partial` is kept for the next try, unless it is damaged, which is DATA_LOSS.
absl::Status Download(HubClient& client, const RemoteFile& file,
                      const std::filesystem::path& partial, const Progress& progress);

// The name under which Download reports to `progress`.
std::string DownloadTask(const RemoteFile& file);

// 0 if there is no such file.
int64_t FileSizeOrZero(const std::filesystem::path& path);

}  // namespace bitsift::hub
