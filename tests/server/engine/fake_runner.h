#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "server/model/model.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

using Tokens = std::vector<int32_t>;

inline const model::StepLimits kFakeLimits = {.tokens = 32,
                                              .sequences = 4,
                                              .context = 256,
                                              .groups = {model::StateSpec{}},
                                              .pages = 64,
                                              .history_pages = 64,
                                              .vocabulary = 331};

// `limits` with a pool of so many pages, and the history pages that a model would give it.
model::StepLimits WithPages(model::StepLimits limits, int64_t pages);

// The trivial model: a hash of the seed and of every token so far.
int32_t HashedToken(std::span<const int32_t> history, uint64_t seed);
float HashedLogprob(std::span<const int32_t> history, int32_t token);
Tokens HashedReply(Tokens prompt, uint64_t seed, int length);

// A model that mostly goes on as its text did after the same token before, so n-grams are often
// right. The second is a draft model for it, which is right more often than not.
int32_t RepeatingToken(std::span<const int32_t> history, uint64_t seed);
int32_t GuessedToken(std::span<const int32_t> history, uint64_t seed);

Tokens RandomTokens(uint64_t seed, int length);

// Runs the trivial model on the history that it reads back through each run's page table, so any
// mistake in sharing, preemption or planning ahead changes the tokens. It fails the test if a plan
// breaks StepRunner's contract, or if a position that a token sees in some group does not hold what
// that group computed from the same tokens.
class FakeRunner final : public model::StepRunner {
 public:
  explicit FakeRunner(const model::StepLimits& limits = kFakeLimits);

  const model::StepLimits& limits() const override { return limits_; }
  void Submit(const model::StepPlan& plan) override;
  absl::StatusOr<std::span<const model::RunResult>> Collect() override;

  model::StepRunner* draft_runner() override { return drafter_.get(); }

  // Adds a draft runner, which picks GuessedToken. An MTP head fails the test if a hidden state is
  // not that of its token.
  FakeRunner& AddDrafter(const model::StepLimits& limits);

  int steps_in_flight() const { return static_cast<int>(queue_.size()); }

  std::function<int32_t(std::span<const int32_t> history, uint64_t seed)> pick = HashedToken;
  // Called as each step, counted from 0, is collected. An error is the device's.
  std::function<absl::Status(int step)> before_step;

 private:
  struct RunView;

  // As with real keys and values, what a slot holds depends on all the tokens before it.
  struct HistorySlot {
    int32_t token = 0;
    uint64_t prefix_hash = 0;
  };

  std::vector<RunView> SplitIntoRuns(const model::StepPlan& plan, const Tokens& tokens) const;
  void CheckLimits(const model::StepPlan& plan, std::span<const RunView> runs) const;
  void CheckWritesAreUnshared(std::span<const RunView> runs) const;
  void ExchangeHiddenStates(const model::StepPlan& plan, const RunView& view, size_t first_token,
                            std::span<const int32_t> history);
  void AdvanceState(const RunView& view, std::span<const uint64_t> hashes);
  // Returns all the sequence's tokens so far.
  Tokens Run(const RunView& view);

  model::StepLimits limits_;
  std::vector<HistorySlot> history_slots_;
  std::vector<uint64_t> state_slots_;
  std::vector<SampleResult> last_samples_;  // of the step that was submitted last
  std::deque<model::StepResults> queue_;
  model::StepResults collected_;
  int steps_ = 0;
  std::unique_ptr<FakeRunner> drafter_;
  // For each history slot, a hash of the tokens from the second to its own. A head shares them.
  std::shared_ptr<std::vector<uint64_t>> hidden_states_;
};

class FakeModel final : public model::Model {
 public:
  explicit FakeModel(const model::StepLimits& limits) : runner_(limits) {}

  const model::StepLimits& limits() const override { return runner_.limits(); }
  void Submit(const model::StepPlan& plan) override { runner_.Submit(plan); }
  absl::StatusOr<std::span<const model::RunResult>> Collect() override { return runner_.Collect(); }
  model::StepRunner* draft_runner() override { return runner_.draft_runner(); }
  FakeRunner& runner() { return runner_; }
  const model::ModelInfo& info() const override { return info_; }
  int logit_rows() const override { return 0; }
  absl::Status ReadLogits(std::span<float> /*logits*/) override {
    return absl::UnimplementedError("no logits");
  }

 private:
  FakeRunner runner_;
  model::ModelInfo info_;
};

}  // namespace bitsift::engine
