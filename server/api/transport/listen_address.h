#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift::api {

struct ListenAddress {
  std::string host;  // a name or a number; an IPv6 number has no brackets
  int port = 0;      // 0 is any free port

  // Parses "HOST:PORT" or "[IPV6]:PORT".
  static absl::StatusOr<ListenAddress> Parse(std::string_view text);

  std::string ToString() const;
};

}  // namespace bitsift::api
