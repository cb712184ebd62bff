#include "base/system/process_limits.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>
#include <utility>

namespace bitsift {
namespace {

// Columns of /proc/self/statm.
enum StatmColumn { kMappedPages = 0, kDataPages = 5 };

int64_t StatmBytes(StatmColumn column) {
  std::array<int64_t, kDataPages + 1> pages{};
  std::ifstream statm("/proc/self/statm");
  for (int64_t& count : pages) statm >> count;
  return pages[column] * sysconf(_SC_PAGESIZE);
}

std::optional<int64_t> SoftLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || !std::in_range<int64_t>(limit.rlim_cur))
    return std::nullopt;
  return static_cast<int64_t>(limit.rlim_cur);
}

// Most of a server's threads start after a model has loaded. The back end and gRPC have some for
// each processor.
int64_t LaterStackBytes() {
  constexpr int64_t kLeastLaterThreads = 12;
  const int64_t expected = 56 + 3 * int64_t{std::thread::hardware_concurrency()};
  std::error_code error;
  const int64_t running =
      std::distance(std::filesystem::directory_iterator("/proc/self/task", error), {});
  const int64_t threads = std::max(expected - running, kLeastLaterThreads);
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  size_t stack_bytes = 0;
  pthread_attr_getstacksize(&defaults, &stack_bytes);
  pthread_attr_destroy(&defaults);
  return threads * static_cast<int64_t>(stack_bytes);
}

std::optional<int64_t> SpaceLeft(int resource, StatmColumn used) {
  const std::optional<int64_t> limit = SoftLimit(resource);
  if (!limit) return std::nullopt;
  const int64_t later_heap_bytes = *limit / 16;
  return std::max<int64_t>(*limit - StatmBytes(used) - LaterStackBytes() - later_heap_bytes, 0);
}

}  // namespace

std::optional<int64_t> AddressSpaceLeft() { return SpaceLeft(RLIMIT_AS, kMappedPages); }

std::optional<int64_t> DataSpaceLeft() { return SpaceLeft(RLIMIT_DATA, kDataPages); }

int64_t AddressSpaceUsed() { return StatmBytes(kMappedPages); }

void LimitMallocArenas() {
  // The arenas then take at most a 64th of the limit.
  constexpr int64_t kSpaceForEachArena = int64_t{4} << 30;
  constexpr int64_t kMostArenas = 64;
  if (const std::optional<int64_t> limit = SoftLimit(RLIMIT_AS)) {
    mallopt(M_ARENA_MAX, static_cast<int>(std::min(1 + *limit / kSpaceForEachArena, kMostArenas)));
  }
}

}  // namespace bitsift
