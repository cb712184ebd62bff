// The cache's folder, which any number of processes may share, and which only its owner can read:
//
//   NAME.weights   an entry. Its mtime is its last use
//   NAME.partial   an entry that is being written, and is locked; or else one whose writer died
//
// An entry appears by a rename and never changes, so readers take no lock. Other files in the
// folder are neither counted nor removed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/system/file_descriptor.h"
#include "server/weight_cache/entry_file.h"

namespace bitsift::weight_cache {

// There is one place for each model and rounding, so a fresh entry replaces a stale one.
std::filesystem::path EntryPath(const std::filesystem::path& folder, const Label& label);

struct StoredEntry {
  enum class State { kComplete, kBeingWritten, kAbandoned };

  std::filesystem::path path;
  State state = State::kComplete;
  int64_t bytes = 0;
  absl::Time last_used;
};

// The least recently used comes first.
std::vector<StoredEntry> ListEntries(const std::filesystem::path& folder);

// An entry while it is written. Unless it is published, its file is removed.
class PartialEntry {
 public:
  // `path` is an EntryPath. Fails, and does not wait, if another is writing that entry.
  static absl::StatusOr<std::unique_ptr<PartialEntry>> Claim(const std::filesystem::path& path);

  PartialEntry(std::filesystem::path path, FileDescriptor file)
      : path_(std::move(path)), file_(std::move(file)) {}
  ~PartialEntry();

  int file() const { return file_.get(); }

  // Gives the file this length, by which other writers count it. First evicts entries until the
  // folder will hold at most `max_bytes`, and at most half of the space that the disk has for it.
  // Evicts nothing if that cannot be reached.
  absl::Status Resize(int64_t bytes, int64_t max_bytes);

  absl::Status Publish();

 private:
  // Where locks do not work, another writer may have taken the name.
  bool HasItsName() const;

  const std::filesystem::path path_;  // of the partial file
  const FileDescriptor file_;
};

}  // namespace bitsift::weight_cache
