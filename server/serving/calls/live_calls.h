#pragma once

#include <cstddef>
#include <set>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/sharing/fair_limit.h"
#include "server/serving/calls/limits.h"

namespace bitsift::serving {

struct CallLimits {
  int calls = 4096;
  size_t unsent_bytes = kMaxUnsentBytes;
  // At either limit, a call that has been unable to send for this long makes way for a new one.
  absl::Duration stall = absl::Seconds(30);

  // Beyond `calls`, for accounts within their share.
  int reserve() const { return (calls + 3) / 4; }
};

// Bounds the calls that a server holds, and the output that their clients have not read. The engine
// cannot: it forgets a request that has finished, however long its reader takes. Thread-safe.
class LiveCalls {
 public:
  class Member {
   public:
    // Makes the call end soon. It must not call LiveCalls.
    virtual void Evict() = 0;

   protected:
    ~Member() = default;
  };

  explicit LiveCalls(const CallLimits& limits = {});

  const CallLimits& limits() const { return limits_; }

  // Fails with RESOURCE_EXHAUSTED at a limit, unless a stalled call can be evicted.
  absl::Status Admit(Member& call, absl::Time now, Account account = 0, std::string peer = "");

  // These do nothing for a call that was refused or evicted.
  void StartSending(Member& call, size_t bytes, absl::Time now);
  void StopSending(Member& call) { StartSending(call, 0, absl::InfiniteFuture()); }
  void Remove(Member& call);

  int count() const;

  // The addresses that have a call open.
  std::set<std::string> peers() const;

  // Returns when no call is live, at `deadline`, or once StopAwaiting has been called.
  void AwaitNone(absl::Time deadline);
  void StopAwaiting();

 private:
  struct Entry {
    Account account = 0;
    std::string peer;
    int64_t sending_bytes = 0;
    absl::Time sending_since = absl::InfiniteFuture();
  };

  absl::Status CheckRoom(Account account) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Erase(Member& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool EvictStalled(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const CallLimits limits_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<Member*, Entry> calls_ ABSL_GUARDED_BY(mutex_);
  FairLimit places_ ABSL_GUARDED_BY(mutex_);
  FairLimit unsent_bytes_ ABSL_GUARDED_BY(mutex_);
  bool awaiting_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace bitsift::serving
