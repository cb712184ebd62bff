// Bearer keys. No error here shows a key, since errors end up in logs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/serving/calls/key_list.h"

namespace bitsift::serving {

// The token in an Authorization header's value, if its scheme is Bearer.
std::optional<std::string_view> BearerToken(std::string_view authorization);

enum class Right { kUse, kAdminister };

struct KeyHolder {
  int32_t number = 0;  // from 1, in the order given; 0 where no key is needed
  bool is_admin = false;
  std::string name;
  KeyLimits limits;
};

// Who may do what. Thread-safe.
class Keys {
 public:
  Keys() = default;
  // A right for which there are no keys is everyone's. An admin key has both rights.
  Keys(std::span<const ListedKey> user_keys, std::span<const ListedKey> admin_keys);

  bool guard(Right right) const { return right == Right::kUse ? guard_use_ : guard_admin_; }

  size_t size() const { return holders_.size(); }

  // Takes the value of an Authorization header. Fails with UNAUTHENTICATED or PERMISSION_DENIED.
  absl::StatusOr<KeyHolder> Check(std::string_view authorization, Right right) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest DigestOf(std::string_view key);

  // By digest, so that the time of a search says nothing about a key.
  std::map<Digest, KeyHolder> holders_;
  bool guard_use_ = false;
  bool guard_admin_ = false;
};

}  // namespace bitsift::serving
