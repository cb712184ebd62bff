#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "server/api/transport/tls.h"
#include "server/cli/serve/serve.h"
#include "server/serving/calls/keys.h"

namespace bitsift::cli {

struct Security {
  std::optional<api::Tls> tls;
  serving::Keys keys;
  serving::BrowserGuard browsers;
};

// Reads the certificates and keys, and refuses flags that would leave the admin service to
// strangers.
absl::StatusOr<Security> ReadSecurity(const ServeFlags& flags);

// Warns if other machines can reach the port with no key, or must send theirs in the clear.
void WarnIfOpen(Log& log, const Security& security, const char* flag,
                const api::ListenAddress& address);

}  // namespace bitsift::cli
