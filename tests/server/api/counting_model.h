#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/model/model.h"

namespace bitsift::api {

// A model that follows each token with the next higher one, and whose steps a test can hold back.
class CountingModel final : public model::Model {
 public:
  static constexpr int kContext = 1 << 16;
  static constexpr int kVocabulary = 1 << 30;
  static constexpr int kBatch = 4;
  static constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

  // From now on, only this many steps may end. Any thread may call it.
  void AllowSteps(int64_t steps) {
    const absl::MutexLock lock(&mutex_);
    steps_allowed_ = steps;
  }

  // Lets the next step end, with a fault of the device.
  void Break() {
    const absl::MutexLock lock(&mutex_);
    broken_ = true;
    steps_allowed_ = kNoLimit;
  }

  const model::StepLimits& limits() const override { return limits_; }
  const model::ModelInfo& info() const override { return info_; }
  int logit_rows() const override { return 0; }
  absl::Status ReadLogits(std::span<float> /*logits*/) override {
    return absl::UnimplementedError("no logits");
  }

  void Submit(const model::StepPlan& plan) override {
    results_.Reset(plan);
    for (size_t i = 0; i < plan.samples.size(); ++i) {
      const int32_t next = plan.tokens[plan.samples[i].token] + 1;
      const int32_t forced = plan.samples[i].forced_token;
      const int32_t token = forced == kNoToken ? next : forced;
      results_.samples()[i] = {.token = token, .logprob = token == next ? -1.0F : -9.0F};
    }
  }

  absl::StatusOr<std::span<const model::RunResult>> Collect() override {
    const auto allowed = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return steps_allowed_ > 0; };
    const absl::MutexLock lock(&mutex_, absl::Condition(&allowed));
    --steps_allowed_;
    if (broken_) return absl::InternalError("it fell off the bus");
    return results_.runs();
  }

 private:
  const model::StepLimits limits_ = {.tokens = 256,
                                     .sequences = kBatch,
                                     .context = kContext,
                                     .groups = {model::StateSpec{}},
                                     .pages = kBatch * model::PagesFor(kContext),
                                     .history_pages = kBatch * model::PagesFor(kContext),
                                     .vocabulary = kVocabulary};
  const model::ModelInfo info_;
  model::StepResults results_;

  absl::Mutex mutex_;
  int64_t steps_allowed_ ABSL_GUARDED_BY(mutex_) = kNoLimit;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bitsift::api
