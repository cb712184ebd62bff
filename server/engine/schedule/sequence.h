#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/engine/cache/state_cache.h"
#include "server/engine/draft/speculator.h"
#include "server/engine/request/tokenized_request.h"
#include "server/engine/schedule/fair_share.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

// A request's tokens, the pages that hold them, and how far the steps have come.
class Sequence {
 public:
  // `short_context` is that of StepLimits. A later request has a greater `arrival`.
  Sequence(TokenizedRequest request, SequenceListener& listener, StateCache& cache,
           int short_context, std::shared_ptr<Share> share, int64_t arrival);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() { ReleasePages(); }

  // The listener has been told. A step in flight may still have a run of the sequence.
  bool ended() const { return listener_ == nullptr; }
  bool in_flight() const { return steps_in_flight_ > 0; }
  bool guided() const { return guided_; }
  bool awaits_filter() const { return !ended() && guided() && !filter_; }
  // Whether only its last token is left to run, so that its client is waiting for the next.
  bool streams() const { return !ended() && (planned_ + 1 >= size() || replays_); }

  Share& share() const { return *share_; }
  int32_t priority() const { return request_.priority; }
  int64_t arrival() const { return arrival_; }
  int size() const { return static_cast<int>(tokens_.size()); }

  // Whether it has come a page further than it was when it last lost its pages, if it ever has.
  bool has_progressed() const { return planned_ >= preempted_at_ + kPageTokens; }

  // The arrival of the blocked sequence that this one was admitted ahead of, or 0.
  int64_t passed() const { return passed_; }
  void set_passed(int64_t arrival) { passed_ = arrival; }

  // How many tokens the next step could run: the rest of a prompt, or one while decoding.
  int runnable() const;

  // Whether its runnable tokens are accepted guesses that a recurrent state has yet to take in, and
  // the token after them.
  bool replays() const { return replays_; }

  // The pages that the sequence lacks to run one more token.
  PageCounts missing_pages() const;

  // The pages that it has yet to take for the rest of its prompt, and for a page of reply.
  PageCounts claimed_pages() const;

  // Takes what the prefix cache has of its tokens, if there is then room for its own claim beside
  // the claims of `others`. Otherwise takes nothing.
  bool TryAdmit(PageCounts others);

  // Takes the pages for a run of `length` runnable tokens. Returns how many tokens have a page,
  // which is fewer if the pages run out.
  int TakePages(int length);

  // Offers the tokens of all its planned runs to the prefix cache, and lets go of the pages that
  // have left a window. The steps with those runs must have been submitted.
  void Commit();

  // Moves past the tokens that other sequences have committed by now.
  void SkipCached();

  // Gives up a snapshot of its recurrent state, if it would need new pages to go on beside that.
  void ForgoSnapshot() { cache_.ForgoSnapshot(holding_); }

  // Gives all its pages back, to compute them again later. Not while in flight.
  void Preempt();

  // Begins a draft that would follow its runnable tokens. Null if it can have none now. While the
  // sequence is in flight, the draft starts a token early, and only shows what one would be worth.
  Speculating* BeginDraft(Speculator& speculator);

  // Takes the pages for the draft that it has begun, if `spare` more are left over. Returns how
  // many guesses its next run then has.
  int AdoptDraft(PageCounts spare);

  // Appends a run of `length` tokens that have their pages, and any guesses that it has adopted,
  // to the next step, with their samples.
  void PlanRun(int length, model::StepPlan& plan);

  // Takes the result of its oldest run in flight. A sequence that has just outgrown LongRoPE's
  // short factors starts again from its first token. A stale run's result is dropped.
  void CompleteRun(const model::RunResult& result);

  // Before each step: ends the sequence if it is cancelled or late, and looks for its next filter.
  void Poll(absl::Time now);
  void End(const absl::Status& status);

 private:
  bool short_rope() const { return holding_.domain.short_rope; }
  int RoomForDraft(int longest) const;
  void Verify(const model::RunResult& result);
  bool ExpectsFilter(model::TokenFilter filter) const;
  void DropRejectedGuesses();
  void Accept(const model::RunResult& result, size_t index);
  void UndoStaleRun();
  void ReleasePages();

  StateCache& cache_;
  SequenceListener* listener_;
  const std::shared_ptr<Share> share_;
  const int64_t arrival_;
  TokenizedRequest request_;     // without its prompt, which is in `tokens_`
  std::vector<int32_t> tokens_;  // the prompt, and the reply as far as the host has seen it
  const int positions_;          // the most that will run; nothing follows the reply's last token
  const int short_context_;
  Holding holding_;
  Usage usage_;

  bool guided_;  // as the listener said after its latest token
  // The run in flight was planned before the sequence became guided, so its sample has no filter.
  bool stale_run_ = false;
  // A guided sequence runs its last known token only once it has this, as the sample that follows
  // that token must keep to the format. Only Poll sets it, so it is fixed while a step is planned.
  std::optional<model::TokenFilter> filter_;
  int planned_ = 0;          // positions that are computed, or in flight
  int next_sample_;          // the first position whose sample has yet to come
  int32_t pending_row_ = 0;  // the index of its latest sample among those of that step
  int steps_in_flight_ = 0;
  bool preempted_ = false;
  int preempted_at_ = 0;
  int64_t passed_ = 0;

  std::unique_ptr<Speculating> speculating_;  // from its first draft on
  int drafts_ = 0;                            // in the run that is planned next, or in flight
  int trial_start_ = 0;                       // the position of that run
  bool replays_ = false;
};

}  // namespace bitsift::engine
