#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "base/sharing/account.h"

namespace bitsift {

// A limit that one account may fill without locking the others out. Beyond it lies a reserve, which
// is only for accounts within their equal share of the limit. So nothing that has been granted is
// ever taken back. Not thread-safe.
class FairLimit {
 public:
  FairLimit(int64_t limit, int64_t reserve) : limit_(limit), reserve_(reserve) {}

  bool HasRoom(Account account, int64_t amount) const;

  // Counts `amount` whether or not there is room. A negative one gives back.
  void Add(Account account, int64_t amount);

  // Whether the account would hold no more than its equal share.
  bool IsWithinShare(Account account, int64_t amount) const;

  int64_t used() const { return used_; }
  int64_t held(Account account) const;

 private:
  const int64_t limit_;
  const int64_t reserve_;
  int64_t used_ = 0;
  absl::flat_hash_map<Account, int64_t> held_;  // none is 0
};

}  // namespace bitsift
