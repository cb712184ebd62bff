#include "server/api/transport/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/status.h"

namespace bitsift::api {
namespace {

union Endpoint {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;

  bool is_v4() const { return any.sa_family == AF_INET; }
  in_port_t& port() { return is_v4() ? v4.sin_port : v6.sin6_port; }
  bool is_wildcard() const {
    return is_v4() ? v4.sin_addr.s_addr == INADDR_ANY : IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr);
  }
  bool is_loopback() const {
    return is_v4() ? ntohl(v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
                   : IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr);
  }
};

absl::Status CannotListen(const ListenAddress& address, const std::string& cause) {
  return absl::UnavailableError(
      absl::StrFormat("cannot listen on %s: %s", address.ToString(), cause));
}

absl::StatusOr<std::vector<Endpoint>> Resolve(const ListenAddress& address) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.host.c_str(), nullptr, &hints, &found); error != 0) {
    return CannotListen(address, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    // A hosts file may list an address twice.
    const auto same = [&](const Endpoint& other) {
      return std::memcmp(&other.any, entry->ai_addr, entry->ai_addrlen) == 0;
    };
    if (std::ranges::any_of(endpoints, same)) continue;
    std::memcpy(&endpoints.emplace_back(Endpoint{}), entry->ai_addr, entry->ai_addrlen);
  }
  if (!endpoints.front().is_wildcard()) return endpoints;
  return std::vector<Endpoint>{{.v4 = {.sin_family = AF_INET}}, {.v6 = {.sin6_family = AF_INET6}}};
}

void TurnOn(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof(on));
}

// Returns a socket and fills in the port, or returns minus the errno.
int Bind(Endpoint& endpoint) {
  const int bound = socket(endpoint.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (bound < 0) return -errno;
  // Otherwise an earlier server's connections in TIME_WAIT would keep the port.
  TurnOn(bound, SOL_SOCKET, SO_REUSEADDR);
  if (!endpoint.is_v4()) TurnOn(bound, IPPROTO_IPV6, IPV6_V6ONLY);
  socklen_t size = sizeof(endpoint);
  if (bind(bound, &endpoint.any, size) == 0 && getsockname(bound, &endpoint.any, &size) == 0) {
    return bound;
  }
  const int error = errno;
  close(bound);
  return -error;
}

// Adds to `sockets` even if it fails. One usable address of a name is enough, as "localhost" names
// ::1 even where IPv6 is off. But if another server has any of them, some clients would reach that.
absl::Status BindAll(ListenAddress& address, std::vector<int>& sockets) {
  ASSIGN_OR_RETURN(std::vector<Endpoint> endpoints, Resolve(address));
  int result = 0;
  for (Endpoint& endpoint : endpoints) {
    endpoint.port() = htons(address.port);
    result = Bind(endpoint);
    if (result == -EADDRINUSE) return CannotListen(address, "the port is already in use");
    if (result < 0) continue;
    sockets.push_back(result);
    address.port = ntohs(endpoint.port());
  }
  if (sockets.empty()) return CannotListen(address, std::generic_category().message(-result));
  return absl::OkStatus();
}

void Accept(int listening, ConnectionLimit* limit, const Listener::Handler& handler) {
  const auto start = std::chrono::steady_clock::now();
  if (limit != nullptr && !limit->MakeRoom(listening)) {
    // So that the search for idle connections takes at most a third of a core.
    const auto searched = std::chrono::steady_clock::now() - start;
    std::this_thread::sleep_for(2 * searched + std::chrono::milliseconds(2));
    return;
  }
  const int accepted = accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0) {
    // The connection still waits, and would wake us again at once.
    const bool starved = errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
    if (starved) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return;
  }
  if (limit != nullptr) limit->Add(accepted);
  TurnOn(accepted, IPPROTO_TCP, TCP_NODELAY);
  handler(accepted);
}

}  // namespace

absl::Status CheckCanListen(const ListenAddress& address) {
  ListenAddress bound = address;
  std::vector<int> sockets;
  absl::Status status = BindAll(bound, sockets);
  std::ranges::for_each(sockets, close);
  return status;
}

bool IsLoopback(const ListenAddress& address) {
  const absl::StatusOr<std::vector<Endpoint>> endpoints = Resolve(address);
  return endpoints.ok() &&
         std::ranges::all_of(*endpoints, [](const Endpoint& one) { return one.is_loopback(); });
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const ListenAddress& address,
                                                          ConnectionLimit* limit, Handler handler) {
  std::unique_ptr<Listener> self(new Listener);
  self->address_ = address;
  self->limit_ = limit;
  RETURN_IF_ERROR(BindAll(self->address_, self->sockets_));
  for (const int socket : self->sockets_) {
    // The kernel keeps a connection that has sent nothing, so that it takes no descriptor.
    constexpr int kDeferSeconds = 30;
    setsockopt(socket, IPPROTO_TCP, TCP_DEFER_ACCEPT, &kDeferSeconds, sizeof(kDeferSeconds));
    if (listen(socket, SOMAXCONN) == 0) continue;
    return CannotListen(address, std::generic_category().message(errno));
  }
  self->thread_ = std::thread(&Listener::Run, self.get(), std::move(handler));
  return self;
}

Listener::~Listener() {
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);  // which `poll` sees as a hang-up
  if (thread_.joinable()) thread_.join();
  std::ranges::for_each(sockets_, close);
}

void Listener::Run(const Handler& handler) const {
  std::vector<pollfd> watched;
  watched.reserve(sockets_.size());
  for (const int socket : sockets_) watched.push_back({.fd = socket, .events = POLLIN});
  while (true) {
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    for (const pollfd& entry : watched) {
      if ((entry.revents & POLLHUP) != 0) return;
      if ((entry.revents & POLLIN) != 0) Accept(entry.fd, limit_, handler);
    }
  }
}

}  // namespace bitsift::api
