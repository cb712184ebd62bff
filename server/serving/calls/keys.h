// Bearer keys. No error here shows a key, since errors end up in logs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace bitsift::serving {

inline constexpr size_t kMaxKeyBytes = 4096;

// Parses keys, one a line or between commas. Blank lines, and those that start with #, are skipped.
// There must be at least one.
absl::StatusOr<std::vector<std::string>> ParseKeys(std::string_view text);

// As ParseKeys, but a comma is an error: in a file it might separate a name from its key.
absl::StatusOr<std::vector<std::string>> ParseKeysFile(std::string_view text);

// Whether a variable's name, in capitals, reads like that of a key.
bool NamesASecret(std::string_view name);

// The token in an Authorization header's value, if its scheme is Bearer.
std::optional<std::string_view> BearerToken(std::string_view authorization);

enum class Right { kUse, kAdminister };

// Who may do what. Thread-safe.
class Keys {
 public:
  Keys() = default;
  // A right for which there are no keys is everyone's. An admin key has both rights.
  Keys(std::span<const std::string> user_keys, std::span<const std::string> admin_keys);

  bool guard(Right right) const { return right == Right::kUse ? guard_use_ : guard_admin_; }

  // Takes the value of an Authorization header, and gives the key's number: from 1, in the order
  // given, or 0 where none is needed. Fails with UNAUTHENTICATED or PERMISSION_DENIED.
  absl::StatusOr<int32_t> Check(std::string_view authorization, Right right) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  struct Holder {
    int32_t number = 0;
    bool is_admin = false;
  };

  static Digest DigestOf(std::string_view key);

  // By digest, so that the time of a search says nothing about a key.
  std::map<Digest, Holder> holders_;
  bool guard_use_ = false;
  bool guard_admin_ = false;
};

}  // namespace bitsift::serving
