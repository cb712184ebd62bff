// Keys as operators write them. No error here shows a key, since errors end up in logs.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace bitsift::serving {

inline constexpr size_t kMaxKeyBytes = 4096;

// 0 is no limit.
struct KeyLimits {
  int64_t max_calls = 0;
  int64_t requests_per_minute = 0;
  int64_t tokens_per_minute = 0;

  bool operator==(const KeyLimits&) const = default;
};

struct ListedKey {
  std::string secret;
  std::string name;  // if not empty, a plain word that starts with a letter
  KeyLimits limits;  // only with a name

  bool operator==(const ListedKey&) const = default;
};

// Parses bare keys, one a line or between commas. Blank lines, and those that start with #, are
// skipped. There must be at least one.
absl::StatusOr<std::vector<ListedKey>> ParseKeys(std::string_view text);

// As ParseKeys, but each line is one key, and then any settings such as `name=alice max_calls=4`.
absl::StatusOr<std::vector<ListedKey>> ParseKeysFile(std::string_view text);

// Keys of one name must have the same limits, and a key that is listed twice the same name.
absl::Status CheckKeysAgree(std::span<const ListedKey> keys);

// Whether a variable's name, in capitals, reads like that of a key.
bool NamesASecret(std::string_view name);

}  // namespace bitsift::serving
