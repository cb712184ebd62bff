#include "server/engine/schedule/sequence.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "server/text/grammar/matcher.h"

namespace bitsift {

Sequence::Sequence(Job job, JobListener& listener, PagePool& pool, int short_context)
    : pool_(pool),
      listener_(&listener),
      scoring_(job.task == Task::kScore),
      deadline_(job.deadline),
      precision_(job.precision),
      tenant_(job.tenant),
      short_context_(short_context),
      allowed_tokens_(std::move(job.allowed_tokens)),
      biases_(std::move(job.biases)),
      wants_alternatives_(job.alternatives > 0),
      guided_(job.guided),
      tokens_(std::move(job.prompt)),
      positions_(size() + job.max_tokens - 1),
      sample_{.settings = job.settings,
              .prompt_tokens = size(),
              .want_logprob = job.logprobs || scoring_},
      usage_{.prompt_tokens = size()},
      short_rope_(size() <= short_context),
      next_sample_(scoring_ || job.scores_prompt ? 0 : size() - 1) {
  if (positions_ == 0) End(absl::OkStatus());  // a score of one token
}

int Sequence::runnable() const {
  if (ended()) return 0;
  if (guided_ && mask_ == nullptr) return std::max(size() - 1 - planned_, 0);
  // Once every known token is planned, the next is the one that the step in flight samples.
  const int end = std::min(std::max(size(), planned_ + 1), positions_);
  return (short_rope_ ? std::min(end, short_context_) : end) - planned_;
}

int Sequence::missing_pages() const {
  return std::max<int>(PagesFor(planned_ + runnable()) - std::ssize(pages_), 0);
}

bool Sequence::may_grow() const { return !ended() && std::ssize(pages_) < PagesFor(positions_); }

bool Sequence::TryAdmit(int spare) {
  SkipCached();
  const int wanted = std::min(PagesFor(size()) + 1, PagesFor(positions_));
  if (wanted - cached_pages_ + spare > pool_.available()) {
    ReleasePages();
    if (!preempted_) usage_.cached_tokens = 0;
    return false;
  }
  Grow();
  return true;
}

void Sequence::Grow() {
  for (int missing = missing_pages(); missing > 0; --missing) pages_.push_back(pool_.Allocate());
}

void Sequence::SkipCached() {
  // The cache has no logits, so a position whose sample is wanted has to run.
  while (!scoring_ && cached_pages_ < next_sample_ / kPageTokens) {
    const std::optional<PageId> page = pool_.Share(KeyOfFirstUncachedPage());
    if (!page) return;
    if (cached_pages_ < std::ssize(pages_)) {
      pool_.Release(std::exchange(pages_[cached_pages_], *page));
    } else {
      pages_.push_back(*page);
    }
    const int end = ++cached_pages_ * kPageTokens;
    if (!preempted_) usage_.cached_tokens += end - planned_;
    planned_ = end;
  }
}

void Sequence::Preempt() {
  ReleasePages();
  preempted_ = true;
}

void Sequence::PlanRun(int length, StepPlan& plan) {
  const int end = planned_ + length;
  StepPlan::Run& run = plan.runs.emplace_back(StepPlan::Run{planned_,
                                                            length,
                                                            precision_,
                                                            allowed_tokens_,
                                                            {},
                                                            biases_,
                                                            wants_alternatives_,
                                                            short_rope_});
  if (const grammar::TokenMask* mask = std::exchange(mask_, nullptr)) {
    run.allowed_tokens = mask->listed;
    if (mask->listed.empty()) run.mask = mask->bits;
  }
  plan.pages.insert(plan.pages.end(), pages_.begin(), pages_.begin() + PagesFor(end));
  for (int position = planned_; position < end; ++position) {
    plan.tokens.push_back(position < size() ? tokens_[position] : PendingToken(pending_row_));
    if (position < next_sample_) continue;
    pending_row_ = static_cast<int32_t>(plan.samples.size());
    plan.sample_tokens.push_back(static_cast<int32_t>(plan.tokens.size()) - 1);
    plan.samples.push_back(sample_);
    if (position + 1 < usage_.prompt_tokens)
      plan.samples.back().forced_token = tokens_[position + 1];
  }
  planned_ = end;
  ++steps_in_flight_;
}

void Sequence::CompleteRun(int end, std::span<const SampleResult> samples,
                           std::span<const Alternatives> alternatives,
                           std::vector<PageId>& duplicates) {
  --steps_in_flight_;
  for (size_t i = 0; i < samples.size() && !ended(); ++i) {
    if (wants_alternatives_ && samples[i].token != kNoToken)
      listener_->OnAlternatives(alternatives[i]);
    Accept(samples[i]);
  }
  // A run that was planned ahead of the sequence's end had a token that was never accepted.
  if (!scoring_) CachePages(std::min(end, size()), duplicates);
  // No run is in flight then, as none is planned past the short context.
  if (short_rope_ && size() > short_context_) {
    Preempt();
    short_rope_ = false;
  }
}

void Sequence::Poll(absl::Time now) {
  if (ended()) return;
  if (const absl::Status wanted = listener_->CheckWanted(); !wanted.ok()) {
    End(wanted);
  } else if (now >= deadline_) {
    End(absl::DeadlineExceededError("the request's deadline passed"));
  } else if (guided_) {
    mask_ = planned_ < size() ? listener_->NextMask() : nullptr;
  }
}

void Sequence::End(const absl::Status& status) {
  if (!ended()) std::exchange(listener_, nullptr)->OnEnd(status, usage_);
}

PageKey Sequence::KeyOfFirstUncachedPage() const {
  PageKey key = {
      .parent = cached_pages_ == 0 ? RootOf(precision_, short_rope_) : pages_[cached_pages_ - 1],
      .tenant = tenant_};
  std::copy_n(&tokens_[static_cast<size_t>(cached_pages_) * kPageTokens], kPageTokens,
              key.tokens.begin());
  return key;
}

void Sequence::Accept(const SampleResult& sample) {
  if (sample.token == kNoToken) {
    End(absl::InternalError(
        absl::StrFormat("the model's logits at position %d are not finite", next_sample_)));
    return;
  }
  if (++next_sample_ >= usage_.prompt_tokens) {
    tokens_.push_back(sample.token);
    ++usage_.completion_tokens;
  }
  if (!listener_->OnToken(sample) || next_sample_ == positions_) End(absl::OkStatus());
}

void Sequence::CachePages(int computed, std::vector<PageId>& duplicates) {
  for (; cached_pages_ < computed / kPageTokens; ++cached_pages_) {
    PageId& page = pages_[cached_pages_];
    const PageKey key = KeyOfFirstUncachedPage();
    if (const std::optional<PageId> twin = pool_.Share(key)) {
      duplicates.push_back(std::exchange(page, *twin));
    } else {
      pool_.Publish(page, key);
    }
  }
}

void Sequence::ReleasePages() {
  // Last page first, so that the pool evicts children before their parents.
  for (; !pages_.empty(); pages_.pop_back()) pool_.Release(pages_.back());
  cached_pages_ = 0;
  planned_ = 0;
}

}  // namespace bitsift
