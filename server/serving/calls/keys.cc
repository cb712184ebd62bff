#include "server/serving/calls/keys.h"

#include <openssl/sha.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace bitsift::serving {

std::optional<std::string_view> BearerToken(std::string_view authorization) {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view value(authorization.data(), authorization.size());
  if (!absl::StartsWithIgnoreCase(value, kScheme)) return std::nullopt;
  const absl::string_view token = absl::StripAsciiWhitespace(value.substr(kScheme.size()));
  return std::string_view(token.data(), token.size());
}

Keys::Keys(std::span<const ListedKey> user_keys, std::span<const ListedKey> admin_keys)
    : guard_use_(!user_keys.empty()), guard_admin_(!admin_keys.empty()) {
  int32_t number = 0;
  for (const ListedKey& key : user_keys)
    holders_.emplace(DigestOf(key.secret), KeyHolder{++number, false, key.name, key.limits});
  for (const ListedKey& key : admin_keys)
    holders_[DigestOf(key.secret)] = {++number, true, key.name, key.limits};
}

absl::StatusOr<KeyHolder> Keys::Check(std::string_view authorization, Right right) const {
  if (!guard(right)) return KeyHolder();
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
  return found->second;
}

Keys::Digest Keys::DigestOf(std::string_view key) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

}  // namespace bitsift::serving
