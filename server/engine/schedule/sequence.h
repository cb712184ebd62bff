#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/engine/cache/page_pool.h"
#include "server/engine/request/job.h"
#include "server/model/run/step.h"

namespace bitsift {

// A job's tokens, the pages that hold them, and how far the steps have come.
class Sequence {
 public:
  // `short_context` is that of StepLimits.
  Sequence(Job job, JobListener& listener, PagePool& pool, int short_context);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() { ReleasePages(); }

  // The listener has been told. Steps in flight may still use the pages.
  bool ended() const { return listener_ == nullptr; }
  bool in_flight() const { return steps_in_flight_ > 0; }

  // How many tokens the next step could run: the rest of a prompt, or one while decoding.
  int runnable() const;

  // The pages that it lacks for those tokens, and whether it may ever need more than it has.
  int missing_pages() const;
  bool may_grow() const;

  // Takes cached and new pages for all its tokens, if that leaves one for it to grow into and
  // `spare` for others. Otherwise takes none.
  bool TryAdmit(int spare);

  // Takes the missing pages, which must be available.
  void Grow();

  // Moves past the pages that others have cached by now. Not while in flight.
  void SkipCached();

  // Gives all its pages back, to compute them again later. Not while in flight.
  void Preempt();

  // Appends a run of `length` runnable tokens, and their samples, to the next step.
  void PlanRun(int length, StepPlan& plan);

  // Takes the results of its oldest run in flight, which reached `end`, and caches the pages that
  // it filled. One that the cache has already is swapped for that, and added to `duplicates`. A
  // sequence that has just outgrown LongRoPE's short factors starts again from its first token.
  void CompleteRun(int end, std::span<const SampleResult> samples,
                   std::span<const Alternatives> alternatives, std::vector<PageId>& duplicates);

  // Before each step: ends it if it is cancelled or late, and looks for the mask that it awaits.
  void Poll(absl::Time now);
  void End(const absl::Status& status);

 private:
  int size() const { return static_cast<int>(tokens_.size()); }
  PageKey KeyOfFirstUncachedPage() const;
  void Accept(const SampleResult& sample);
  void CachePages(int computed, std::vector<PageId>& duplicates);
  void ReleasePages();

  PagePool& pool_;
  JobListener* listener_;
  const bool scoring_;
  const absl::Time deadline_;
  const Precision precision_;
  const Tenant tenant_;
  const int short_context_;
  const std::vector<int32_t> allowed_tokens_;
  const std::vector<LogitBias> biases_;
  const bool wants_alternatives_;
  const bool guided_;
  // Its last token waits for this. Only Poll sets it, so it does not change while a step is
  // planned.
  const grammar::TokenMask* mask_ = nullptr;
  std::vector<int32_t> tokens_;  // the prompt, and the reply as far as the host has seen it
  const int positions_;          // the most that it will run; nothing follows its last token
  const SampleRequest sample_;
  Usage usage_;

  bool short_rope_;  // until it outgrows `short_context_`
  std::vector<PageId> pages_;
  int cached_pages_ = 0;     // the first of `pages_`, which are in the prefix cache
  int planned_ = 0;          // positions that are computed, or in flight
  int next_sample_;          // the first position whose sample has yet to come
  int32_t pending_row_ = 0;  // of its latest sample, in that step's results
  int steps_in_flight_ = 0;
  bool preempted_ = false;
};

}  // namespace bitsift
