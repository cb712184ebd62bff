#include "base/sharing/fair_limit.h"

#include "base/check.h"

namespace bitsift {

bool FairLimit::HasRoom(Account account, int64_t amount) const {
  if (used_ + amount <= limit_) return true;
  return used_ + amount <= limit_ + reserve_ && IsWithinShare(account, amount);
}

void FairLimit::Add(Account account, int64_t amount) {
  if (amount == 0) return;
  used_ += amount;
  const int64_t held = held_[account] += amount;
  DCHECK(held >= 0);
  if (held == 0) held_.erase(account);
}

bool FairLimit::IsWithinShare(Account account, int64_t amount) const {
  const int64_t accounts = std::ssize(held_) + (held_.contains(account) ? 0 : 1);
  return held(account) + amount <= limit_ / accounts;
}

int64_t FairLimit::held(Account account) const {
  const auto found = held_.find(account);
  return found == held_.end() ? 0 : found->second;
}

}  // namespace bitsift
