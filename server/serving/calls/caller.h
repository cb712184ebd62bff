// Who is calling, and so whose caches a request may use.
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
};

class Caller {
 public:
  // Fails as Keys::Check does. Callers differ if their certificates or their authorization values
  // do, even where there are no keys: a gateway may have checked those.
  static absl::StatusOr<Caller> Identify(const Keys& keys, const Credentials& credentials,
                                         Right right);

  // The number of its key, as Keys gives it.
  int32_t key() const { return key_; }

  // Each salt gives the caller other caches.
  engine::Tenant TenantFor(std::string_view cache_salt) const;

 private:
  Caller() = default;

  int32_t key_ = 0;
  engine::Tenant identity_ = {};
};

}  // namespace bitsift::serving
