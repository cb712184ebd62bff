// The formats are those of the kernel's Documentation/admin-guide/cgroup-v2.rst and cgroup-v1/.
#include "base/cgroup.h"

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/files.h"

namespace bitsift {
namespace {

using Path = std::filesystem::path;
using Strings = std::vector<std::string>;

Strings Lines(const Path& file) { return absl::StrSplit(ReadFile(file).value_or(""), '\n'); }

Strings Words(const Path& file) {
  return absl::StrSplit(ReadFile(file).value_or(""), absl::ByAnyChar(" \n"), absl::SkipEmpty());
}

// Version 2 writes "no limit" as "max", and version 1 as -1 or as nearly 2^63.
std::optional<int64_t> Number(const Strings& words, size_t index = 0) {
  constexpr int64_t kUnlimited = int64_t{1} << 60;
  int64_t value = 0;
  if (index >= words.size() || !absl::SimpleAtoi(words[index], &value)) return std::nullopt;
  if (value < 0 || value >= kUnlimited) return std::nullopt;
  return value;
}

std::optional<int64_t> NumberAfter(const Strings& words, const std::string& key) {
  return Number(words, std::ranges::find(words, key) - words.begin() + 1);
}

bool Lists(const std::string& commas, const std::string& item) {
  const Strings items = absl::StrSplit(commas, ',');
  return std::ranges::find(items, item) != items.end();
}

// mountinfo writes spaces and backslashes in octal.
Path Unescape(const std::string& field) {
  std::string text;
  return absl::CUnescape(field, &text) ? text : field;
}

struct Groups {
  bool version_2 = true;
  std::vector<Path> folders;  // of the process's own group, and of the ancestors that it can see
};

Groups FindGroups(const Path& root, const std::string& controller) {
  Groups groups;
  Path own;
  // "ID:CONTROLLERS:PATH". Where both versions are mounted, 2 has the controllers that 1 lacks.
  for (const std::string& line : Lines(root / "proc/self/cgroup")) {
    const Strings fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    if (fields[0] == "0") own = fields[2];
    if (Lists(fields[1], controller)) {
      own = fields[2];
      groups.version_2 = false;
      break;
    }
  }
  // "ID PARENT DEVICE GROUP FOLDER OPTIONS [TAG...] - TYPE SOURCE CONTROLLERS"
  for (const std::string& line : Lines(root / "proc/self/mountinfo")) {
    const Strings fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != (groups.version_2 ? "cgroup2" : "cgroup")) continue;
    if (!groups.version_2 && !Lists(fields.back(), controller)) continue;
    // A container's mount may start at any group, even at one that this process is not in.
    const Path below = own.lexically_relative(Unescape(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    groups.folders.push_back(root / Unescape(fields[4]).relative_path());
    if (below == ".") continue;
    for (const Path& part : below) groups.folders.push_back(groups.folders.back() / part);
  }
  return groups;
}

std::optional<double> CpuOf(const Path& folder, bool version_2) {
  const Strings words = Words(folder / (version_2 ? "cpu.max" : "cpu.cfs_quota_us"));
  const std::optional<int64_t> quota = Number(words);
  const std::optional<int64_t> period =
      version_2 ? Number(words, 1) : Number(Words(folder / "cpu.cfs_period_us"));
  if (!quota || !period || *period == 0) return std::nullopt;
  return static_cast<double>(*quota) / static_cast<double>(*period);
}

std::optional<CgroupMemory> MemoryOf(const Path& folder, bool version_2) {
  constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
  const auto read = [&](const char* file) { return Number(Words(folder / file)); };
  const Strings stat = Words(folder / "memory.stat");
  // Past memory.high a process is not killed, but it all but stops. The hierarchical limit covers
  // ancestors that a container cannot see.
  const int64_t limit =
      version_2 ? std::min(read("memory.max").value_or(kNone), read("memory.high").value_or(kNone))
                : std::min(read("memory.limit_in_bytes").value_or(kNone),
                           NumberAfter(stat, "hierarchical_memory_limit").value_or(kNone));
  if (limit == kNone) return std::nullopt;

  // The counters "file" and "cache" would not do: they include tmpfs, which cannot be reclaimed.
  const std::string with_descendants = version_2 ? "" : "total_";
  int64_t used = read(version_2 ? "memory.current" : "memory.usage_in_bytes").value_or(0);
  for (const char* reclaimable : {"active_file", "inactive_file", "slab_reclaimable"}) {
    used -= NumberAfter(stat, with_descendants + reclaimable).value_or(0);
  }
  return CgroupMemory{limit, std::clamp<int64_t>(limit - used, 0, limit)};
}

}  // namespace

std::optional<double> CgroupCpuLimit(const Path& root) {
  const Groups groups = FindGroups(root, "cpu");
  std::optional<double> least;
  for (const Path& folder : groups.folders) {
    if (const std::optional<double> limit = CpuOf(folder, groups.version_2)) {
      least = std::min(*limit, least.value_or(*limit));
    }
  }
  return least;
}

std::optional<CgroupMemory> CgroupMemoryLimit(const Path& root) {
  const Groups groups = FindGroups(root, "memory");
  std::optional<CgroupMemory> least;
  for (const Path& folder : groups.folders) {
    const std::optional<CgroupMemory> memory = MemoryOf(folder, groups.version_2);
    if (!memory) continue;
    // An ancestor with a higher limit may have less free, as other groups use it too.
    const CgroupMemory other = least.value_or(*memory);
    least = CgroupMemory{std::min(memory->limit_bytes, other.limit_bytes),
                         std::min(memory->free_bytes, other.free_bytes)};
  }
  return least;
}

}  // namespace bitsift
