#pragma once

#include <functional>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace bitsift::serving {

// What a server tells probes, on both ports. Thread-safe.
class Health {
 public:
  // While it is stopping, a server still takes requests. Once it is closing, it does not.
  enum class Phase { kStarting, kServing, kStopping, kClosing, kFailed };

  struct Report {
    absl::Status live;   // If not, the process should be restarted.
    absl::Status ready;  // If not, it should get no new requests.
  };

  // Never goes back to an earlier phase.
  void Advance(Phase phase);
  void SetHasModels(bool has_models);

  Phase phase() const;
  Report report() const;

  // Tells `watcher` now and at each change, under a lock, in place of any before. It may be null.
  void Watch(std::function<void(const Report&)> watcher);

 private:
  Report MakeReport() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kStarting;
  bool has_models_ ABSL_GUARDED_BY(mutex_) = false;
  std::function<void(const Report&)> watcher_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bitsift::serving
