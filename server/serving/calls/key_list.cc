#include "server/serving/calls/key_list.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/utf8.h"

namespace bitsift::serving {
namespace {

struct LimitSetting {
  absl::string_view name;
  int64_t KeyLimits::* value;
};

constexpr LimitSetting kLimitSettings[] = {
    {"max_calls", &KeyLimits::max_calls},
    {"requests_per_minute", &KeyLimits::requests_per_minute},
    {"tokens_per_minute", &KeyLimits::tokens_per_minute},
};

bool IsSetting(absl::string_view word) {
  const absl::string_view name = word.substr(0, word.find('='));
  return name != word &&
         (name == "name" || std::ranges::count(kLimitSettings, name, &LimitSetting::name) > 0);
}

// As in an env file. Base64 has an equals sign too, but only at its end.
bool IsAssignment(absl::string_view key) {
  const std::string line = absl::AsciiStrToUpper(key);
  const size_t sign = line.find_first_of(absl::StrContains(line, "BITSIFT_") ? "=:" : "=");
  if (sign == std::string::npos || !NamesASecret(line.substr(0, sign))) return false;
  return line.find_first_not_of('=', sign) != std::string::npos || line.starts_with("BITSIFT_");
}

absl::Status CheckKey(absl::string_view key) {
  if (IsAssignment(key)) {
    return Invalid("a key stands alone, with no \"BITSIFT_API_KEY=\" or other name before it");
  }
  // As in a line whose key was an unset variable, which would leave one that anybody can guess.
  if (IsSetting(key)) return Invalid("a line starts with its key, and its settings follow");
  if (key.size() > kMaxKeyBytes) {
    return Invalid("a key has at most %d bytes, but this has %d", kMaxKeyBytes, key.size());
  }
  if (absl::StrContains(key, ',')) return Invalid("a file has one key on each line, and no comma");
  // As after `--api-key=$UNSET`, which takes the next flag for its value.
  if (absl::StartsWith(key, "--")) return Invalid("a key does not start with \"--\"");
  if (key.find_first_of("\"'") != key.npos) return Invalid("a key is written without quotes");
  if (!std::ranges::all_of(key, absl::ascii_isgraph)) {
    return Invalid("a key has only ASCII letters, digits and punctuation, and no spaces");
  }
  return absl::OkStatus();
}

absl::Status CheckKeyName(absl::string_view name) {
  constexpr size_t kMaxBytes = 64;
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-_.", c);
  };
  if (!name.empty() && name.size() <= kMaxBytes && absl::ascii_isalpha(name[0]) &&
      std::ranges::all_of(name, is_plain)) {
    return absl::OkStatus();
  }
  return Invalid("a name starts with a letter, and has at most %d ASCII letters, digits and -_.",
                 kMaxBytes);
}

absl::Status ReadSetting(absl::string_view word, ListedKey& key) {
  if (!IsSetting(word)) {
    return Invalid(
        "a key has no spaces, and only name=, max_calls=, requests_per_minute= and "
        "tokens_per_minute= may follow it");
  }
  const std::pair<absl::string_view, absl::string_view> setting =
      absl::StrSplit(word, absl::MaxSplits('=', 1));
  const auto [name, value] = setting;
  if (name == "name") {
    if (!key.name.empty()) return Invalid("it has two names");
    key.name = std::string(value);
    return CheckKeyName(value);
  }
  constexpr int64_t kMost = 1'000'000'000'000;
  int64_t& limit = key.limits.*std::ranges::find(kLimitSettings, name, &LimitSetting::name)->value;
  if (limit != 0) return Invalid("it has %s twice", name);
  if (absl::SimpleAtoi(value, &limit) && limit >= 1 && limit <= kMost) return absl::OkStatus();
  return Invalid("%s must be a whole number from 1 to %d", name, kMost);
}

absl::StatusOr<ListedKey> ReadBareKey(absl::string_view text) {
  RETURN_IF_ERROR(CheckKey(text));
  return ListedKey{.secret = std::string(text)};
}

absl::StatusOr<ListedKey> ReadKeyLine(absl::string_view line) {
  const std::vector<absl::string_view> words =
      absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  const bool has_settings = words.size() > 1 && IsSetting(words[1]);
  if (!has_settings && IsAssignment(line)) return CheckKey(line);
  ASSIGN_OR_RETURN(ListedKey key, ReadBareKey(words[0]));
  for (const absl::string_view word : std::span(words).subspan(1))
    RETURN_IF_ERROR(ReadSetting(word, key));
  if (key.name.empty() && key.limits != KeyLimits())
    return Invalid("a key with limits needs a name, such as name=alice");
  return key;
}

absl::StatusOr<std::vector<ListedKey>> SplitKeys(
    std::string_view bytes, char separator, absl::StatusOr<ListedKey> (*read)(absl::string_view)) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText("it", bytes));
  std::vector<ListedKey> keys;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (absl::StartsWith(absl::StripLeadingAsciiWhitespace(line), "#")) continue;
    for (const absl::string_view part : absl::StrSplit(line, separator, absl::SkipWhitespace())) {
      absl::StatusOr<ListedKey> key = read(absl::StripAsciiWhitespace(part));
      RETURN_IF_ERROR(WithContext(key.status(), absl::StrFormat("key %d", keys.size() + 1)));
      keys.push_back(*std::move(key));
    }
  }
  if (keys.empty()) return Invalid("expected at least one key, got none");
  return keys;
}

}  // namespace

absl::StatusOr<std::vector<ListedKey>> ParseKeys(std::string_view text) {
  return SplitKeys(text, ',', ReadBareKey);
}

absl::StatusOr<std::vector<ListedKey>> ParseKeysFile(std::string_view text) {
  return SplitKeys(text, '\n', ReadKeyLine);
}

absl::Status CheckKeysAgree(std::span<const ListedKey> keys) {
  std::map<std::string_view, size_t> by_secret;
  std::map<std::string_view, size_t> by_name;
  for (size_t i = 0; i < keys.size(); ++i) {
    const size_t twin = by_secret.emplace(keys[i].secret, i).first->second;
    if (keys[twin].name != keys[i].name)
      return Invalid("keys %d and %d are the same, but their names differ", twin + 1, i + 1);
    const size_t namesake = by_name.emplace(keys[i].name, i).first->second;
    if (keys[namesake].limits != keys[i].limits) {
      return Invalid("keys %d and %d have the same name, so they need the same limits",
                     namesake + 1, i + 1);
    }
  }
  return absl::OkStatus();
}

bool NamesASecret(std::string_view name) {
  const std::set<std::string> words = absl::StrSplit(std::string(name), absl::ByAnyChar("_- "));
  return std::ranges::any_of(std::array{"APIKEY", "KEY", "KEYS", "PASSWORD", "SECRET", "TOKEN"},
                             [&words](const char* word) { return words.contains(word); });
}

}  // namespace bitsift::serving
