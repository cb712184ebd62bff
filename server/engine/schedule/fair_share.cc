#include "server/engine/schedule/fair_share.h"

#include <algorithm>
#include <utility>

namespace bitsift::engine {
namespace {

// Most masks come within this. The device idles meanwhile.
constexpr absl::Duration kLongestWaitForMask = absl::Milliseconds(4);

// A short request can then finish before the next shared step.
constexpr int kMostStepsOfCredit = 2;
// Quick steps make up for slow ones, so that an occasional prompt causes no catching up.
constexpr absl::Duration kMostSurplus = absl::Milliseconds(100);
constexpr absl::Duration kMemoryOfSharing = absl::Seconds(30);

bool HasCredit(const Share& share) { return share.credit > absl::ZeroDuration(); }

}  // namespace

std::shared_ptr<Share> FairShares::Join(Account account) {
  if (std::exchange(last_account_, account).value_or(account) != account) another_has_come_ = true;
  const auto found = std::ranges::find(shares_, account, &Share::account);
  if (found != shares_.end()) return *found;
  return shares_.emplace_back(std::make_shared<Share>(
      Share{.account = account, .admission_turn = NextTurn(), .prompt_turn = NextTurn()}));
}

void FairShares::DropUnused() {
  std::erase_if(shares_, [](const auto& share) { return share.use_count() == 1; });
}

bool FairShares::IsShared(absl::Time now) {
  if (std::exchange(another_has_come_, false) || shares_.size() > 1)
    shared_until_ = now + kMemoryOfSharing;
  return now < shared_until_;
}

FairShares::StepKind FairShares::ChooseStep(absl::Time now, int most_tokens, bool may_wait) {
  most_tokens_ = most_tokens;
  const int active = CountActive();
  bool is_owed = false;
  bool can_catch_up = false;
  bool others_can_run = false;
  for (const auto& share : shares_) {
    if (share->wanted_tokens == 0) continue;
    // A newcomer has waited for the last step, and had no part in it.
    if (std::exchange(share->is_new, false) && active > 1 &&
        active * TimeAlone(*share) < shared_time_) {
      share->credit = kMostStepsOfCredit * shared_time_ / (active - 1);
    }
    is_owed = is_owed || HasCredit(*share);
    can_catch_up = can_catch_up || (HasCredit(*share) && share->can_run);
    others_can_run = others_can_run || (!HasCredit(*share) && share->can_run);
  }
  const bool is_due = is_owed && others_can_run && catch_up_left_ > absl::ZeroDuration();
  if (is_due && !can_catch_up && may_wait) {
    waiting_since_ = std::min(waiting_since_, now);
    if (now - waiting_since_ < std::min(kLongestWaitForMask, catch_up_left_))
      return StepKind::kNoneYet;
  }
  const bool catches_up = is_due && can_catch_up;
  for (const auto& share : shares_) share->sits_out = catches_up && !HasCredit(*share);
  if (waiting_since_ <= now) Spend(now - std::exchange(waiting_since_, absl::InfiniteFuture()));
  return catches_up ? StepKind::kCatchUp : StepKind::kShared;
}

void FairShares::RecordStep(bool catches_up, int tokens, absl::Duration took) {
  if (catches_up) return Spend(took);
  shared_tokens_ = tokens;
  shared_time_ = took;
  const absl::Duration most = kMostStepsOfCredit * took;
  catch_up_left_ = std::min(catch_up_left_ + took, most);
  const int active = CountActive();
  for (const auto& share : shares_) {
    if (active < 2 || share->wanted_tokens == 0) {
      share->credit = absl::ZeroDuration();
      continue;
    }
    // After catching up for this long, it has had 1/active of the time.
    const absl::Duration owed = (took - active * TimeAlone(*share)) / (active - 1);
    const absl::Duration least = std::min(share->credit, -kMostSurplus);
    share->credit = std::clamp(share->credit + owed, least, most);
  }
}

int FairShares::CountActive() const {
  return static_cast<int>(
      std::ranges::count_if(shares_, [](const auto& share) { return share->wanted_tokens > 0; }));
}

absl::Duration FairShares::TimeAlone(const Share& share) const {
  const int64_t tokens = std::min<int64_t>(share.wanted_tokens, most_tokens_);
  return shared_time_ * (idle_tokens_ + tokens) / (idle_tokens_ + shared_tokens_);
}

void FairShares::Spend(absl::Duration time) {
  catch_up_left_ -= time;
  for (const auto& share : shares_) {
    if (HasCredit(*share)) share->credit -= time;
  }
}

}  // namespace bitsift::engine
