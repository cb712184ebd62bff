#include "server/engine/schedule/sequence.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/check.h"

namespace bitsift::engine {

Sequence::Sequence(TokenizedRequest request, SequenceListener& listener, StateCache& cache,
                   int short_context, std::shared_ptr<Share> share, int64_t arrival)
    : cache_(cache),
      listener_(&listener),
      share_(std::move(share)),
      arrival_(arrival),
      request_(std::move(request)),
      tokens_(std::move(request_.prompt)),
      positions_(size() + request_.max_tokens - 1),
      short_context_(short_context),
      holding_(cache.Start({request_.tenant, request_.precision, size() <= short_context},
                           request_.uses_prefix_cache && request_.task != Task::kScore, size())),
      usage_{.prompt_tokens = size()},
      guided_(listener.guided()),
      next_sample_(request_.task == Task::kScore || request_.scores_prompt ? 0 : size() - 1) {
  request_.steering.prompt_tokens = size();
  if (request_.task == Task::kScore) request_.steering.wants_logprob = true;
  if (positions_ == 0) End(absl::OkStatus());  // a score of one token
}

int Sequence::runnable() const {
  if (ended()) return 0;
  if (guided() && !filter_ && replays_) return 0;
  if (guided() && !filter_) return std::max(cache_.RunEnd(holding_, size() - 1) - planned_, 0);
  // Once every known token is planned, the next is the one that the step in flight samples.
  const int end = cache_.RunEnd(holding_, std::min(std::max(size(), planned_ + 1), positions_));
  return (short_rope() ? std::min(end, short_context_) : end) - planned_;
}

PageCounts Sequence::missing_pages() const {
  return cache_.Missing(holding_, planned_ + std::min(runnable(), 1));
}

PageCounts Sequence::claimed_pages() const {
  if (ended()) return {};
  const int known = std::max(size(), planned_ + 1);
  return cache_.Claim(holding_, std::min(known + kPageTokens, positions_));
}

bool Sequence::TryAdmit(PageCounts others) {
  SkipCached();
  if (!cache_.HasRoomFor(claimed_pages() + others)) {
    ReleasePages();
    if (!preempted_) usage_.cached_tokens = 0;
    return false;
  }
  TakePages(std::min(runnable(), 1));
  listener_->OnAdmitted();
  return true;
}

int Sequence::TakePages(int length) { return cache_.Grow(holding_, planned_ + length) - planned_; }

void Sequence::Commit() {
  // A run that was planned ahead of the sequence's end had a token that was never accepted.
  // A stale run's position will be written again, so no other sequence may come to share its page.
  const int settled = stale_run_ ? size() - 1 : size();
  cache_.Commit(holding_, std::span(tokens_).first(std::min(planned_, settled)));
}

void Sequence::SkipCached() {
  if (ended()) return;
  // The cache has no logits, so a position whose sample is wanted has to run.
  const int cached = cache_.Resume(holding_, std::span(tokens_).first(next_sample_));
  if (cached == 0) return;
  DCHECK(cached > planned_);
  if (!preempted_) usage_.cached_tokens += cached - planned_;
  planned_ = cached;
}

void Sequence::Preempt() {
  DCHECK(!in_flight());
  preempted_at_ = std::max(preempted_at_, planned_);
  ReleasePages();
  preempted_ = true;
}

int Sequence::RoomForDraft(int longest) const {
  int end = short_rope() ? std::min(positions_, short_context_) : positions_;
  if (!cache_.CanRerun()) {
    if (!cache_.CanBeginTrial(holding_)) return 0;
    // A snapshot needs a run that ends with its page. That also bounds what is replayed.
    end = std::min(end, model::PagesFor(size()) * kPageTokens);
  }
  const int replayed = std::max(size() - 1 - planned_, 0);
  return std::min(longest - replayed, end - size());
}

Speculating* Sequence::BeginDraft(Speculator& speculator) {
  if (ended() || next_sample_ != size() - 1 || (guided() && !filter_)) return nullptr;
  // A snapshot may cut a prompt's chunk down to one token, which is no decode.
  if (planned_ + runnable() < size()) return nullptr;
  const int room = RoomForDraft(speculator.longest_draft());
  if (room <= 0) return nullptr;
  std::unique_ptr<Lookahead> lookahead = guided() ? listener_->LookAhead() : nullptr;
  if (guided() && lookahead == nullptr) return nullptr;
  if (speculating_ == nullptr) speculating_ = speculator.Start(holding_, request_.steering);
  speculating_->draft.Begin(tokens_, room, std::move(lookahead));
  // Few requests say how long their reply will be. One that has gone on is likely to go on.
  constexpr int kUsualReply = 64;
  speculating_->tokens_to_come =
      std::min(positions_ - next_sample_, kUsualReply + 2 * usage_.completion_tokens);
  if (!cache_.CanRerun()) speculating_->replayed_on_miss = std::max(size() - planned_, 1);
  return speculating_.get();
}

int Sequence::AdoptDraft(PageCounts spare) {
  CHECK(!in_flight() && planned_ + runnable() == size());
  int end = size() + speculating_->draft.size();
  if (!cache_.HasRoomFor(cache_.Missing(holding_, end) + spare))
    end = std::min(end, holding_.end() * kPageTokens);
  if (end == size() || !cache_.BeginTrial(holding_)) return 0;
  trial_start_ = planned_;
  drafts_ = cache_.Grow(holding_, end) - size();
  return drafts_;
}

void Sequence::PlanRun(int length, model::StepPlan& plan) {
  DCHECK(length > 0 && length <= runnable());
  model::StepPlan::Run run = {planned_, length, request_.precision, short_rope()};
  const model::TokenFilter filter =
      std::exchange(filter_, std::nullopt).value_or(model::TokenFilter{});
  for (int position = run.position; position < run.end(); ++position) {
    plan.tokens.push_back(position < size() ? tokens_[position] : PendingToken(pending_row_));
    if (position < next_sample_) continue;
    pending_row_ = static_cast<int32_t>(plan.samples.size());
    const bool scores_prompt = position + 1 < usage_.prompt_tokens;
    plan.samples.push_back({.token = static_cast<int32_t>(plan.tokens.size()) - 1,
                            .steering = &request_.steering,
                            .forced_token = scores_prompt ? tokens_[position + 1] : kNoToken,
                            .filter = filter});
    ++run.samples;
  }
  for (; run.drafts < drafts_; ++run.drafts, ++run.length, ++run.samples) {
    const Draft& draft = speculating_->draft;
    plan.samples.push_back({.token = static_cast<int32_t>(plan.tokens.size()),
                            .steering = &request_.steering,
                            .filter = draft.FilterAfter(run.drafts + 1)});
    plan.tokens.push_back(draft.guesses()[run.drafts]);
  }
  plan.runs.push_back(run);
  cache_.AppendTables(holding_, run, plan);
  planned_ = run.end();
  replays_ = false;
  ++steps_in_flight_;
}

void Sequence::CompleteRun(const model::RunResult& result) {
  --steps_in_flight_;
  if (stale_run_) return UndoStaleRun();
  if (drafts_ > 0) {
    Verify(result);
  } else {
    for (size_t i = 0; i < result.samples.size() && !ended(); ++i) Accept(result, i);
  }
  // No run is in flight then, as none is planned past the short context.
  if (short_rope() && size() > short_context_) {
    Preempt();
    holding_.domain.short_rope = false;
  }
}

void Sequence::Poll(absl::Time now) {
  if (ended()) return;
  DCHECK(listener_->guided() == guided_);
  if (const absl::Status wanted = listener_->CheckWanted(); !wanted.ok()) {
    End(wanted);
  } else if (now >= request_.deadline) {
    End(absl::DeadlineExceededError("the request's deadline passed"));
  } else if (guided()) {
    // While its last known token is in flight, the listener's filter is still that of the token's
    // own sample.
    filter_ = planned_ < size() ? listener_->NextFilter() : std::nullopt;
  }
}

void Sequence::End(const absl::Status& status) {
  if (!ended()) std::exchange(listener_, nullptr)->OnEnd(status, usage_);
}

// A sample counts only if it was drawn after the very tokens, and under the very filter, that a
// step without guesses would have had.
void Sequence::Verify(const model::RunResult& result) {
  const Draft& draft = speculating_->draft;
  usage_.draft_tokens += drafts_;
  for (int i = 0; i <= drafts_ && !ended(); ++i) {
    if (i > 0 && !ExpectsFilter(draft.FilterAfter(i))) break;
    const bool is_guessed = i < drafts_ && result.samples[i].token == draft.guesses()[i];
    if (is_guessed) ++usage_.accepted_draft_tokens;
    Accept(result, i);
    if (!is_guessed) break;
  }
  DropRejectedGuesses();
}

bool Sequence::ExpectsFilter(model::TokenFilter filter) const {
  const std::optional<model::TokenFilter> expected =
      guided() ? listener_->NextFilter() : model::TokenFilter{};
  return expected && std::ranges::equal(expected->listed, filter.listed) &&
         std::ranges::equal(expected->mask, filter.mask);
}

// Later runs overwrite their keys and values. A recurrent state cannot be cut back, so it returns
// to the start of the run.
void Sequence::DropRejectedGuesses() {
  if (std::exchange(drafts_, 0) == 0) return;
  const bool keeps_all = planned_ == size() - 1;
  cache_.EndTrial(holding_, keeps_all);
  replays_ = !keeps_all && !cache_.CanRerun();
  planned_ = replays_ ? trial_start_ : size() - 1;
}

void Sequence::Accept(const model::RunResult& result, size_t index) {
  const SampleResult& sample = result.samples[index];
  if (sample.token == kNoToken) {
    End(absl::InternalError(
        absl::StrFormat("the model's logits at position %d are not finite", next_sample_)));
    return;
  }
  if (request_.steering.wants_alternatives) listener_->OnAlternatives(result.alternatives[index]);
  const bool is_reply = ++next_sample_ >= usage_.prompt_tokens;
  if (is_reply) {
    tokens_.push_back(sample.token);
    ++usage_.completion_tokens;
  }
  if (!listener_->OnToken(sample) || next_sample_ == positions_) {
    End(absl::OkStatus());
  } else if (is_reply) {
    guided_ = listener_->guided();
    stale_run_ = guided_ && in_flight();
  }
}

// The sample is dropped even if the filter would allow it, since the same seed picks another token
// from the filtered distribution.
void Sequence::UndoStaleRun() {
  DCHECK(!in_flight() && planned_ == size());
  if (cache_.CanRerun()) {
    --planned_;
  } else {
    Preempt();
  }
  stale_run_ = false;
}

void Sequence::ReleasePages() {
  DropRejectedGuesses();
  replays_ = false;
  if (speculating_ != nullptr && speculating_->follower) speculating_->follower->Release();
  Commit();
  cache_.Release(holding_);
  planned_ = 0;
}

}  // namespace bitsift::engine
