#include "server/serving/health.h"

#include <algorithm>
#include <utility>

namespace bitsift::serving {

void Health::Advance(Phase phase) {
  const absl::MutexLock lock(&mutex_);
  phase_ = std::max(phase_, phase);
  Publish();
}

void Health::SetHasModels(bool has_models) {
  const absl::MutexLock lock(&mutex_);
  has_models_ = has_models;
  Publish();
}

Health::Phase Health::phase() const {
  const absl::MutexLock lock(&mutex_);
  return phase_;
}

Health::Report Health::report() const {
  const absl::MutexLock lock(&mutex_);
  return MakeReport();
}

void Health::Watch(std::function<void(const Report&)> watcher) {
  const absl::MutexLock lock(&mutex_);
  watcher_ = std::move(watcher);
  Publish();
}

Health::Report Health::MakeReport() const {
  if (phase_ == Phase::kFailed) {
    const absl::Status failure = absl::UnavailableError("the device failed");
    return {failure, failure};
  }
  if (phase_ == Phase::kStarting) return {.ready = absl::UnavailableError("loading")};
  if (phase_ != Phase::kServing) return {.ready = absl::UnavailableError("shutting down")};
  return {.ready = has_models_ ? absl::OkStatus() : absl::UnavailableError("no model is loaded")};
}

void Health::Publish() {
  if (watcher_) watcher_(MakeReport());
}

}  // namespace bitsift::serving
