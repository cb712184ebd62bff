#include "server/serving/calls/dispatcher.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_format.h"
#include "base/sharing/interruption.h"

namespace bitsift::serving {
namespace {

int ThreadsPerAccount() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 2, 6);
}

}  // namespace

Dispatcher::Dispatcher()
    : small_jobs_({.threads_per_account = ThreadsPerAccount()}),
      large_jobs_({.threads_per_account = 2, .slow_task = {}}) {}

void Dispatcher::Prepare(Job job, std::function<void(const absl::Status&)> work) {
  const Account account = job.account;
  const int64_t large_bytes = job.bytes > kSmallRequestBytes ? static_cast<int64_t>(job.bytes) : 0;
  if (const absl::Status room = Admit(job, large_bytes); !room.ok()) return work(room);
  auto task = [this, job = std::move(job), large_bytes, work = std::move(work)] {
    const InterruptionScope scope(
        [&] { return job.is_cancelled && (abandoned_ || job.is_cancelled()); });
    work(Interrupted() ? CauseOfInterruption() : absl::OkStatus());
    const MutexLock lock(mutex_);
    backlog_.Add(job.account, -large_bytes);
    if (--jobs_ == 0) became_idle_.NotifyAll();
  };
  (large_bytes > 0 ? large_jobs_ : small_jobs_).Post(account, std::move(task));
}

absl::Status Dispatcher::Explain(const absl::Status& outcome) const {
  return !outcome.ok() && Interrupted() ? CauseOfInterruption() : outcome;
}

void Dispatcher::AwaitPrepared() {
  const MutexLock lock(mutex_);
  while (jobs_ > 0) became_idle_.Wait(mutex_);
}

absl::Status Dispatcher::Admit(const Job& job, int64_t large_bytes) {
  const MutexLock lock(mutex_);
  if (job.may_be_refused && large_bytes > 0 && !backlog_.HasRoom(job.account, large_bytes)) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%d MiB of large requests are waiting to be tokenized; try again later",
                        backlog_.used() >> 20));
  }
  backlog_.Add(job.account, large_bytes);
  ++jobs_;
  return absl::OkStatus();
}

absl::Status Dispatcher::CauseOfInterruption() const {
  return abandoned_ ? absl::UnavailableError("the server is shutting down")
                    : absl::CancelledError("the request was cancelled");
}

}  // namespace bitsift::serving
