#include "server/serving/calls/caller.h"

#include <openssl/sha.h>

#include <cstring>
#include <string>

#include "base/status.h"

namespace bitsift::serving {
namespace {

// `earlier` has a fixed length, so no two lists of parts give the hash the same bytes.
engine::Tenant Chain(const engine::Tenant& earlier, std::string_view part) {
  std::string bytes(earlier.begin(), earlier.end());
  bytes += part;
  engine::Tenant digest;
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return digest;
}

}  // namespace

absl::StatusOr<Caller> Caller::Identify(const Keys& keys, const Credentials& credentials,
                                        Right right) {
  Caller caller;
  ASSIGN_OR_RETURN(caller.key_, keys.Check(credentials.authorization, right));
  const std::optional<std::string_view> token = BearerToken(credentials.authorization);
  const std::string authorization =
      token ? "Bearer " + std::string(*token) : std::string(credentials.authorization);
  caller.identity_ = Chain(Chain({}, authorization), credentials.certificate);

  std::string who;
  if (caller.key_.number > 0) {
    who = caller.key_.name.empty() ? authorization : caller.key_.name;
  } else if (credentials.certificate.empty()) {
    who = authorization + '\n';
    who += credentials.peer.substr(0, credentials.peer.rfind(':'));
  }
  const engine::Tenant digest = Chain(Chain({}, who), credentials.certificate);
  std::memcpy(&caller.account_, digest.data(), sizeof(Account));
  return caller;
}

engine::Tenant Caller::TenantFor(std::string_view cache_salt) const {
  return Chain(identity_, cache_salt);
}

}  // namespace bitsift::serving
