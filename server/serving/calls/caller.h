// Who is calling, and so whose caches a request may use, and whose share it counts against.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/engine/request/tokenized_request.h"
#include "server/serving/calls/keys.h"

namespace bitsift::serving {

// Each is empty if the client gave none.
struct Credentials {
  std::string_view authorization;  // the header's value
  std::string_view certificate;    // in PEM, and already verified
  std::string_view peer;           // HOST:PORT
};

class Caller {
 public:
  // Fails as Keys::Check does. Callers differ if their certificates or their authorization values
  // do, even where there are no keys: a gateway may have checked those.
  static absl::StatusOr<Caller> Identify(const Keys& keys, const Credentials& credentials,
                                         Right right);

  const KeyHolder& key() const { return key_; }

  // That of its key's name, or else of its key, and of its certificate. With neither, callers
  // differ by their hosts and their authorization values, which is only as honest as they are.
  Account account() const { return account_; }

  // Each salt gives the caller other caches.
  engine::Tenant TenantFor(std::string_view cache_salt) const;

 private:
  Caller() = default;

  KeyHolder key_;
  Account account_ = 0;
  engine::Tenant identity_ = {};
};

}  // namespace bitsift::serving
