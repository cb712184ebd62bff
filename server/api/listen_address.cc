#include "server/api/listen_address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstdint>
#include <memory>
#include <system_error>

#include "base/status.h"

namespace bitsift {
namespace {

// Returns 0, or the errno of the failure.
int TryBind(const addrinfo& address) {
  const int descriptor = socket(address.ai_family, address.ai_socktype, address.ai_protocol);
  if (descriptor < 0) return errno;
  // As gRPC does, so that the closed connections of an earlier server are no obstacle.
  const int on = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  const int error = bind(descriptor, address.ai_addr, address.ai_addrlen) == 0 ? 0 : errno;
  close(descriptor);
  return error;
}

absl::Status CannotListen(const ListenAddress& address, const std::string& cause) {
  return absl::UnavailableError(
      absl::StrFormat("cannot listen on %s: %s", address.ToString(), cause));
}

}  // namespace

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

absl::Status CheckCanListen(const ListenAddress& address) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int lookup_error =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (lookup_error != 0) return CannotListen(address, gai_strerror(lookup_error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  // One usable address of a name is enough, as "localhost" names ::1 even where IPv6 is off. But if
  // another server has any of them, some clients would reach that one.
  bool usable = false;
  int error = 0;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    error = TryBind(*entry);
    if (error == EADDRINUSE) return CannotListen(address, "the port is already in use");
    usable = usable || error == 0;
  }
  return usable ? absl::OkStatus() : CannotListen(address, std::generic_category().message(error));
}

}  // namespace bitsift
