#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/progress.h"

namespace bitsift::cli {

// Shows long work: on a terminal as a bar that is erased when the work ends, and elsewhere as a
// plain line every few seconds. Quick work shows nothing. Thread-safe.
class ProgressDisplay {
 public:
  // On standard error.
  ProgressDisplay();
  ProgressDisplay(std::FILE* out, bool terminal) : out_(out), terminal_(terminal) {}
  // Erases the bar of work that failed, to make way for the error.
  ~ProgressDisplay();

  // The display must outlive its use.
  Progress AsProgress();

  void Update(std::string_view task, int64_t done, int64_t total, absl::Time now);

 private:
  void EraseBar() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::FILE* const out_;
  const bool terminal_;

  absl::Mutex mutex_;
  std::string task_ ABSL_GUARDED_BY(mutex_);
  absl::Time started_ ABSL_GUARDED_BY(mutex_);
  int64_t done_at_start_ ABSL_GUARDED_BY(mutex_) = 0;  // a download may be resumed
  absl::Time next_show_ ABSL_GUARDED_BY(mutex_);
  bool bar_shown_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bitsift::cli
