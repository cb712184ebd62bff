// The limits that Linux's control groups, of version 1 or 2, put on this process.
//
// The tightest of the process's own group and its ancestors counts. A file that is missing or
// cannot be understood sets no limit. `root` is the folder that holds proc/ and the mounts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace bitsift {

// The quota of processor time, in processors: 1.5 for `docker run --cpus 1.5`.
std::optional<double> CgroupCpuLimit(const std::filesystem::path& root = "/");

struct CgroupMemory {
  int64_t limit_bytes = 0;
  int64_t free_bytes = 0;  // counts the page cache that the kernel could reclaim

  bool operator==(const CgroupMemory&) const = default;
};

std::optional<CgroupMemory> CgroupMemoryLimit(const std::filesystem::path& root = "/");

}  // namespace bitsift
