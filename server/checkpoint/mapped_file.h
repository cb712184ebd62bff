#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace bitsift {

// A whole file, mapped read-only. Its bytes keep their address when it is moved.
class MappedFile {
 public:
  // Errors name the path; a missing file is NOT_FOUND.
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return {start_.get(), start_.get_deleter().size}; }

  // Drops the pages under `part` from resident memory, if it lies in this file. The next read
  // brings them back.
  void Evict(std::span<const std::byte> part) const;

 private:
  struct Unmap {
    void operator()(std::byte* start) const;
    size_t size;
  };

  MappedFile(std::byte* start, size_t size) : start_(start, Unmap{size}) {}

  std::unique_ptr<std::byte, Unmap> start_;
};

}  // namespace bitsift
