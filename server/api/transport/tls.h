#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace bitsift::api {

// What both ports need for TLS, in PEM.
struct Tls {
  // Takes paths, of which the last may be empty. The libraries that serve the ports would refuse a
  // wrong file without saying why, so this checks each.
  static absl::StatusOr<Tls> Read(const std::string& certificate, const std::string& key,
                                  const std::string& client_authorities);

  std::string certificate;  // the server's own, and then any that lead to its authority
  std::string key;
  std::string client_authorities;  // if not empty, clients need a certificate from one of these
};

}  // namespace bitsift::api
