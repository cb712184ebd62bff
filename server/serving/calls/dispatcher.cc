#include "server/serving/calls/dispatcher.h"

#include "absl/strings/str_format.h"

namespace bitsift::serving {

absl::Status Dispatcher::Prepare(size_t request_bytes, std::function<void()> work) {
  if (request_bytes <= kSmallRequestBytes) {
    work();
    return absl::OkStatus();
  }
  const absl::MutexLock lock(&mutex_);
  if (backlog_bytes_ + request_bytes > kMaxBacklogBytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%d MiB of large requests are waiting to be tokenized; try again later",
                        backlog_bytes_ >> 20));
  }
  backlog_bytes_ += request_bytes;
  preparers_.Post([this, request_bytes, work = std::move(work)] {
    work();
    const absl::MutexLock lock(&mutex_);
    backlog_bytes_ -= request_bytes;
  });
  return absl::OkStatus();
}

void Dispatcher::AwaitPrepared() {
  const auto is_idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return backlog_bytes_ == 0; };
  const absl::MutexLock lock(&mutex_, absl::Condition(&is_idle));
}

}  // namespace bitsift::serving
