// Divides a device's time among accounts.
//
// A step of many tokens is slow, so an account with one request would crawl beside one with sixty.
// With N accounts, each is promised 1/N of the speed that it would have alone. Sharing a step is
// usually better than that for all. When it is not, the light accounts earn credit, which they
// spend on catch-up steps that the others sit out.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "base/sharing/account.h"

namespace bitsift::engine {

// One account's standing with a scheduler, for as long as it has requests there.
struct Share {
  Account account = 0;

  // Of its running sequences, as of the last Count.
  int running = 0;
  int64_t held_tokens = 0;
  int64_t wanted_tokens = 0;  // that the next step could run, if their masks had come
  bool can_run = false;
  int32_t last_priority = 0;  // the least urgent

  // On the clock of FairShares::NextTurn. The earlier goes first.
  int64_t admission_turn = 0;
  int64_t prompt_turn = 0;

  // Of the step that is being planned.
  bool is_blocked = false;  // its next sequence has found no room
  bool sits_out = false;
  int prompt_tokens = 0;
  int prompt_priority = 0;  // the most urgent among its prompts

  absl::Duration credit;  // negative after steps that were better than its promise
  bool is_new = true;     // until it has wanted a step
};

class FairShares {
 public:
  // `idle_tokens` are as many as double the time of a step: what reading the weights is worth.
  explicit FairShares(int idle_tokens) : idle_tokens_(idle_tokens) {}

  // The share lasts for as long as any caller keeps it.
  std::shared_ptr<Share> Join(Account account);
  void DropUnused();

  const std::vector<std::shared_ptr<Share>>& all() const { return shares_; }

  // Whether a second account has had requests lately, and so is likely to come again.
  bool IsShared(absl::Time now);

  int64_t NextTurn() { return ++turns_; }

  enum class StepKind {
    kShared,
    kCatchUp,
    kNoneYet,  // The accounts with credit are about to get their masks.
  };

  // Sets `sits_out` of each share, from what it wants. No account gets over `most_tokens` in a
  // step.
  StepKind ChooseStep(absl::Time now, int most_tokens, bool may_wait);

  // Settles the credits once a step has completed.
  void RecordStep(bool catches_up, int tokens, absl::Duration took);

 private:
  int CountActive() const;
  // What the last shared step would have taken with only this account's tokens.
  absl::Duration TimeAlone(const Share& share) const;
  void Spend(absl::Duration time);

  const int idle_tokens_;
  std::vector<std::shared_ptr<Share>> shares_;
  int64_t turns_ = 0;
  int most_tokens_ = 0;
  std::optional<Account> last_account_;
  bool another_has_come_ = false;
  absl::Time shared_until_ = absl::InfinitePast();

  // Of the last shared step.
  int shared_tokens_ = 0;
  absl::Duration shared_time_;
  // Shared steps earn this, so catching up has at most half of the time, however many accounts come
  // and go.
  absl::Duration catch_up_left_;
  absl::Time waiting_since_ = absl::InfiniteFuture();
};

}  // namespace bitsift::engine
