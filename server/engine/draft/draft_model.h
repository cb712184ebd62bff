// Guesses from a draft model or an MTP head.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/engine/cache/state_cache.h"
#include "server/engine/draft/draft.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

// Plans the steps of a draft runner, in a cache of its own. The runner sees a sequence's tokens
// only when it is asked for a guess, so it costs nothing while it is of no use.
class DraftModel {
 public:
  // What the runner has computed of one sequence.
  class Follower {
   public:
    // `target` is the sequence's holding in its own model's cache. It and `steering` must outlive
    // the follower.
    Follower(DraftModel& model, Draft& draft, const Holding& target,
             const model::Steering& steering);
    Follower(const Follower&) = delete;
    Follower& operator=(const Follower&) = delete;
    ~Follower() { Release(); }

    // Gives all its pages back.
    void Release();

    // The tokens of the draft's text that the runner has yet to see.
    int backlog() const { return static_cast<int>(tokens().size()) - computed_; }

    // Skips what the runner's prefix cache has of the backlog.
    void SkipCached();

    // Whether a step could add a guess to the draft, or come closer to one.
    bool CanGuess() const;

    // After the last step for a draft: forgets the guesses, and caches the rest.
    void Settle();

   private:
    friend class DraftModel;

    // The draft's text as the runner has it, and how much of that is known.
    std::span<const int32_t> tokens() const { return draft_.text().subspan(model_.lead_); }
    int known() const { return draft_.known() - model_.lead_; }

    // Appends a run of up to `most` tokens, unless its pages are lacking.
    bool PlanRun(int most, model::StepPlan& plan);
    int32_t HiddenSlot(int position) const;

    DraftModel& model_;
    Draft& draft_;
    const Holding& target_;
    model::Steering steering_;
    Holding holding_;
    int computed_ = 0;
    bool stalled_ = false;  // It gives this draft no further guess.
    bool has_run_ = false;  // for this draft
  };

  explicit DraftModel(const model::StepLimits& limits)
      : limits_(limits), lead_(limits.reads_hidden_states ? 1 : 0), cache_(limits) {}

  // A step for followers that CanGuess, of which those that are over a page behind share
  // `backlog_tokens`. Null if none can run. It is valid until Complete, which must come next.
  const model::StepPlan* Plan(std::span<Follower* const> followers, int backlog_tokens);

  // Adds the step's samples to their drafts.
  void Complete(std::span<const model::RunResult> results);

  int used_pages() const { return cache_.pool().used(); }

 private:
  const model::StepLimits limits_;
  const int lead_;  // how many of a sequence's first tokens the runner leaves out
  StateCache cache_;
  model::StepPlan plan_;
  std::vector<Follower*> planned_;  // for each run
};

}  // namespace bitsift::engine
