#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "server/model/run/step.h"

namespace bitsift {

using Tokens = std::vector<int32_t>;

inline constexpr StepLimits kFakeLimits = {
    .tokens = 32, .sequences = 4, .context = 256, .pages = 64, .vocabulary = 331};

// The trivial model: a hash of the seed and of every token so far.
int32_t HashedToken(std::span<const int32_t> history, uint64_t seed);
float HashedLogprob(std::span<const int32_t> history, int32_t token);
Tokens HashedReply(Tokens prompt, uint64_t seed, int length);

Tokens RandomTokens(uint64_t seed, int length);

// Runs the trivial model on the history that it reads back through each run's page table, so any
// mistake in sharing, preemption or planning ahead changes the tokens. It fails the test if a plan
// breaks StepRunner's contract, or writes to a page that another sequence has in flight.
class FakeRunner final : public StepRunner {
 public:
  explicit FakeRunner(const StepLimits& limits = kFakeLimits);

  const StepLimits& limits() const override { return limits_; }
  void Submit(const StepPlan& plan) override;
  absl::StatusOr<std::span<const SampleResult>> Collect() override;

  int steps_in_flight() const { return static_cast<int>(queue_.size()); }

  std::function<int32_t(std::span<const int32_t> history, uint64_t seed)> pick = HashedToken;
  // Called as each step, counted from 0, is collected. An error is the device's.
  std::function<absl::Status(int step)> before_step;

 private:
  // As with real keys and values, what a slot holds depends on all the tokens before it.
  struct Slot {
    int32_t token = 0;
    uint64_t prefix_hash = 0;
  };

  void CheckPlan(const StepPlan& plan) const;
  Tokens Run(const StepPlan::Run& run, std::span<const int32_t> tokens,
             std::span<const int32_t> pages);

  StepLimits limits_;
  std::vector<Slot> slots_;
  std::deque<StepPlan> queue_;
  std::vector<SampleResult> results_;
  int steps_ = 0;
};

}  // namespace bitsift
