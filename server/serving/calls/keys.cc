#include "server/serving/calls/keys.h"

#include <openssl/sha.h>

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/utf8.h"

namespace bitsift::serving {
namespace {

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

absl::StatusOr<std::vector<std::string>> SplitKeys(std::string_view bytes, char separator) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText("it", bytes));
  std::vector<std::string> keys;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (absl::StartsWith(absl::StripLeadingAsciiWhitespace(line), "#")) continue;
    for (const absl::string_view key : absl::StrSplit(line, separator, absl::SkipWhitespace())) {
      keys.emplace_back(absl::StripAsciiWhitespace(key));
      RETURN_IF_ERROR(WithContext(CheckKey(keys.back()), absl::StrFormat("key %d", keys.size())));
    }
  }
  if (keys.empty()) return Invalid("expected at least one key, got none");
  return keys;
}

}  // namespace

bool NamesASecret(std::string_view name) {
  const std::set<std::string> words = absl::StrSplit(std::string(name), absl::ByAnyChar("_- "));
  return std::ranges::any_of(std::array{"APIKEY", "KEY", "KEYS", "PASSWORD", "SECRET", "TOKEN"},
                             [&words](const char* word) { return words.contains(word); });
}

absl::StatusOr<std::vector<std::string>> ParseKeys(std::string_view text) {
  return SplitKeys(text, ',');
}

absl::StatusOr<std::vector<std::string>> ParseKeysFile(std::string_view text) {
  return SplitKeys(text, '\n');
}

std::optional<std::string_view> BearerToken(std::string_view authorization) {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view value(authorization.data(), authorization.size());
  if (!absl::StartsWithIgnoreCase(value, kScheme)) return std::nullopt;
  const absl::string_view token = absl::StripAsciiWhitespace(value.substr(kScheme.size()));
  return std::string_view(token.data(), token.size());
}

Keys::Keys(std::span<const std::string> user_keys, std::span<const std::string> admin_keys)
    : guard_use_(!user_keys.empty()), guard_admin_(!admin_keys.empty()) {
  int32_t number = 0;
  for (const std::string& key : user_keys) holders_.emplace(DigestOf(key), Holder{++number});
  for (const std::string& key : admin_keys) holders_[DigestOf(key)] = {++number, true};
}

absl::StatusOr<int32_t> Keys::Check(std::string_view authorization, Right right) const {
  if (!guard(right)) return 0;
  const std::optional<std::string_view> key = BearerToken(authorization);
  if (!key) {
    return absl::UnauthenticatedError(
        "this server needs a key, in the header \"authorization: Bearer KEY\"");
  }
  const auto found = holders_.find(DigestOf(*key));
  if (found == holders_.end()) return absl::UnauthenticatedError("the key is not known here");
  if (right == Right::kAdminister && !found->second.is_admin) {
    return absl::PermissionDeniedError("this call needs an admin key");
  }
  return found->second.number;
}

Keys::Digest Keys::DigestOf(std::string_view key) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

}  // namespace bitsift::serving
