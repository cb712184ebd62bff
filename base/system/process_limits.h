// The limits that `ulimit` puts on this process's memory. Unlike a cgroup's, they count pages that
// have only been reserved, such as threads' stacks and an unused KV cache.
#pragma once

#include <cstdint>
#include <optional>

namespace bitsift {

// What `ulimit -v` has left for mappings of any kind, files too. Nothing if there is no limit.
// Room is held back for a server's threads and heap, as `new` ends the process if it fails.
std::optional<int64_t> AddressSpaceLeft();

// The same for `ulimit -d`, which counts writable private mappings.
std::optional<int64_t> DataSpaceLeft();

int64_t AddressSpaceUsed();

// glibc reserves 64 MiB for each thread that allocates, and so fills a limited address space. Under
// `ulimit -v`, this makes threads share arenas instead. Call it before there are many threads.
void LimitMallocArenas();

}  // namespace bitsift
