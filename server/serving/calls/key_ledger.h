#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/locks.h"
#include "server/engine/request/tokenized_request.h"
#include "server/serving/calls/keys.h"

namespace bitsift::serving {

// How long a client should wait before it retries a call that got RESOURCE_EXHAUSTED.
int64_t RetryAfterSeconds(const absl::Status& refusal);

// What each named key has used, and whether its limits allow more. A name keeps its record when the
// keys are read again. Thread-safe.
class KeyLedger {
 public:
  struct Totals {
    int64_t open_calls = 0;
    int64_t prompt_tokens = 0;
    int64_t completion_tokens = 0;
    std::map<absl::StatusCode, int64_t> endings;
  };

  // Opens a call, or fails with RESOURCE_EXHAUSTED. A reply's length is not known yet, so a key may
  // start calls for as long as it has any tokens left, and then waits until it has paid its debt.
  absl::Status Open(const KeyHolder& key, absl::Time now);
  void Close(const KeyHolder& key);

  // Counts a call that has ended, whether or not it was opened.
  void Record(const KeyHolder& key, absl::StatusCode code, const engine::Usage& usage,
              absl::Time now);

  std::map<std::string, Totals> totals() const;

 private:
  // A leaky bucket, which holds a minute's allowance.
  struct Bucket {
    void Drain(int64_t per_minute, absl::Time now);

    double level = 0;
    absl::Time time = absl::InfinitePast();
  };

  struct Entry {
    Totals totals;
    Bucket requests;
    Bucket tokens;
  };

  mutable Mutex mutex_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bitsift::serving
