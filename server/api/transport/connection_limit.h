#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/locks.h"

namespace bitsift::api {

// Keeps the connections of all ports within the process's descriptors. At the limit, idle ones are
// evicted, so that they cannot keep a probe out, and newcomers wait in the kernel's backlog
// meanwhile. Thread-safe.
class ConnectionLimit {
 public:
  struct Options {
    // A connection is accepted only while a descriptor below this is free.
    int descriptors = 0;
    // Those that await an answer, as HOST:PORT.
    std::function<std::set<std::string>()> busy_peers;
    std::function<void()> on_eviction;
    // A connection is accepted with its first bytes, and has this long to become a call.
    std::chrono::milliseconds least_age{40};
  };

  // How many descriptors connections may have, given the process's limit. Fails if that is too few
  // to serve with.
  static absl::StatusOr<int> UsableDescriptors();

  explicit ConnectionLimit(Options options) : options_(std::move(options)) {}

  // Whether a connection may be accepted on `listening` now. If not, it tries to make room, which
  // takes the evicted connections' owners a moment.
  bool MakeRoom(int listening);

  // The socket stays its owner's, who may close it at any time. An eviction looks to the owner as
  // if the client had stopped sending.
  void Add(int socket);

 private:
  struct Connection {
    ino_t inode = 0;  // tells the socket from a later file with its descriptor; 0 for none
    std::chrono::steady_clock::time_point accepted;
  };

  void EvictIdle();

  const Options options_;
  Mutex mutex_;
  std::vector<Connection> connections_ ABSL_GUARDED_BY(mutex_);  // by descriptor
};

}  // namespace bitsift::api
