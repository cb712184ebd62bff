#include "server/engine/draft/draft_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"

namespace bitsift::engine {

DraftModel::Follower::Follower(DraftModel& model, Draft& draft, const Holding& target,
                               const model::Steering& steering)
    : model_(model),
      draft_(draft),
      target_(target),
      steering_(steering),
      holding_(model.cache_.Start({target.domain.tenant, target.domain.precision,
                                   target.prompt_tokens <= model.limits_.short_context},
                                  target.shares, target.prompt_tokens - model.lead_)) {
  // With the request's settings and its draws, a close distribution gives the same token.
  steering_.prompt_tokens -= model.lead_;
  steering_.draw_offset = static_cast<int16_t>(model.lead_);
  steering_.wants_logprob = true;
  steering_.wants_alternatives = false;
}

void DraftModel::Follower::Release() {
  model_.cache_.Release(holding_);
  computed_ = 0;
}

void DraftModel::Follower::SkipCached() {
  if (holding_.domain.short_rope && known() > model_.limits_.short_context) {
    Release();
    holding_.domain.short_rope = false;
  }
  // The last token has to run, for its sample.
  if (backlog() > kPageTokens)
    computed_ = std::max(computed_, model_.cache_.Resume(holding_, tokens().first(known() - 1)));
}

bool DraftModel::Follower::CanGuess() const {
  const model::StepLimits& limits = model_.limits_;
  const auto end = static_cast<int>(tokens().size());
  if (stalled_ || !draft_.open() || backlog() <= 0) return false;
  if (end > (holding_.domain.short_rope ? limits.short_context : limits.context)) return false;
  // A guess has a hidden state only if the head has just made one for it.
  if (limits.reads_hidden_states && end > known() &&
      (backlog() > 1 || !has_run_ || HiddenSlot(end - 1) == kNoRow)) {
    return false;
  }
  return model_.cache_.HasRoomFor(model_.cache_.Claim(holding_, end));
}

int32_t DraftModel::Follower::HiddenSlot(int position) const {
  return position / kPageTokens < target_.end() ? model::HistorySlot(target_.nodes, position)
                                                : kNoRow;
}

bool DraftModel::Follower::PlanRun(int most, model::StepPlan& plan) {
  StateCache& cache = model_.cache_;
  const std::span<const int32_t> text = tokens();
  int end = cache.RunEnd(holding_, computed_ + std::min(backlog(), most));
  // A recurrent state has to stop after the known tokens, since it can go back only to there.
  if (!cache.CanRerun() && computed_ < known()) end = std::min(end, known());
  end = cache.Grow(holding_, end);
  if (end <= computed_ || (computed_ == known() && !cache.BeginTrial(holding_))) {
    stalled_ = true;
    return false;
  }
  stalled_ = end < known();

  const bool is_head = model_.limits_.reads_hidden_states;
  model::StepPlan::Run run = {
      .position = computed_, .length = end - computed_, .short_rope = holding_.domain.short_rope};
  for (int position = run.position; position < end; ++position) {
    plan.tokens.push_back(text[position]);
    if (is_head) plan.hidden_slots.push_back(HiddenSlot(position));
  }
  if (end == std::ssize(text)) {
    run.samples = 1;
    plan.samples.push_back({.token = static_cast<int32_t>(plan.tokens.size()) - 1,
                            .steering = &steering_,
                            .filter = draft_.FilterAfter(draft_.size()),
                            .hidden_slot = is_head ? HiddenSlot(end) : kNoRow});
  }
  plan.runs.push_back(run);
  cache.AppendTables(holding_, run, plan);
  computed_ = end;
  has_run_ = true;
  return true;
}

// Even the guesses that turn out right are run again, together with the token after them. That
// costs a small model little, and gives an MTP head its model's true hidden states.
void DraftModel::Follower::Settle() {
  stalled_ = false;
  if (!std::exchange(has_run_, false)) return draft_.NoteModelUnused();
  if (computed_ > known()) model_.cache_.EndTrial(holding_, /*keeps=*/false);
  computed_ = std::min(computed_, known());
  model_.cache_.Commit(holding_, tokens().first(computed_));
}

const model::StepPlan* DraftModel::Plan(std::span<Follower* const> followers, int backlog_tokens) {
  plan_.Clear(limits_.groups.size());
  planned_.clear();
  const auto tokens = [this] { return static_cast<int>(plan_.tokens.size()); };
  for (const bool lags : {false, true}) {
    const int most = lags ? std::min(limits_.tokens, tokens() + backlog_tokens) : limits_.tokens;
    for (Follower* const follower : followers) {
      const int room = most - tokens();
      const bool has_place = room > 0 && std::ssize(planned_) < limits_.sequences;
      if (has_place && (follower->backlog() > kPageTokens) == lags &&
          follower->PlanRun(room, plan_)) {
        planned_.push_back(follower);
      }
    }
  }
  return planned_.empty() ? nullptr : &plan_;
}

void DraftModel::Complete(std::span<const model::RunResult> results) {
  CHECK(results.size() == planned_.size());
  for (size_t i = 0; i < results.size(); ++i) {
    for (const SampleResult& sample : results[i].samples) {
      if (sample.token != kNoToken)
        planned_[i]->draft_.AddModelGuess(sample.token, std::exp(sample.logprob));
    }
  }
}

}  // namespace bitsift::engine
