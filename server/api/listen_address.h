#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift {

struct ListenAddress {
  std::string host;  // a name or a number; an IPv6 number has no brackets
  int port = 0;      // 0 is any free port

  // Parses "HOST:PORT" or "[IPV6]:PORT".
  static absl::StatusOr<ListenAddress> Parse(std::string_view text);

  std::string ToString() const;
};

// Says why the address cannot be listened on, which gRPC does not, and says it before a long load.
// It accepts no connection, so clients that wait for the port still wait for the server.
absl::Status CheckCanListen(const ListenAddress& address);

}  // namespace bitsift
