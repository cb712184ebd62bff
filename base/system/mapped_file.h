#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace bitsift {

// A whole file, mapped read-only. bytes() stays valid when the object is moved. If the file is
// truncated while mapped, the bytes read as zeros and the process carries on: see FileChangeWatch.
class MappedFile {
 public:
  // Errors name the path; a missing file is NOT_FOUND.
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  MappedFile(MappedFile&&) noexcept;
  MappedFile& operator=(MappedFile&&) noexcept;
  ~MappedFile();

  std::span<const std::byte> bytes() const;

  // Drops the pages under `part` from resident memory, if it lies in this file. The next read
  // brings them back.
  void Evict(std::span<const std::byte> part) const;

 private:
  struct Mapping;

  explicit MappedFile(std::unique_ptr<Mapping> mapping);

  std::unique_ptr<Mapping> mapping_;  // null for an empty file
};

// Tells whether what was read from mapped files can be trusted.
class FileChangeWatch {
 public:
  FileChangeWatch();

  // ABORTED if, since this watch was made, a mapped file could not be read, or a file was unmapped
  // that had been written to while mapped.
  absl::Status Check() const;

 private:
  int64_t changes_before_;
};

}  // namespace bitsift
