#include "server/api/transport/listen_address.h"

#include <charconv>
#include <cstdint>
#include <system_error>

#include "base/status.h"

namespace bitsift::api {

absl::StatusOr<ListenAddress> ListenAddress::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (colon == std::string_view::npos || host.empty() ||
      bracketed != (host.find(':') != std::string_view::npos)) {
    return Invalid("expected HOST:PORT, such as 127.0.0.1:50051 or [::]:50051, got \"%s\"", text);
  }
  const std::string_view digits = text.substr(colon + 1);
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), port);
  if (error != std::errc() || end != digits.data() + digits.size()) {
    return Invalid("expected a port from 0 to 65535, got \"%s\"", digits);
  }
  return ListenAddress{.host = std::string(host), .port = port};
}

std::string ListenAddress::ToString() const {
  return host.find(':') == std::string::npos ? absl::StrFormat("%s:%d", host, port)
                                             : absl::StrFormat("[%s]:%d", host, port);
}

}  // namespace bitsift::api
