#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/transport/connection_limit.h"
#include "server/api/transport/listen_address.h"

namespace bitsift::api {

// Says why the address cannot be listened on, before a long load. It accepts no connection, so
// clients that wait for the port still wait for the server.
absl::Status CheckCanListen(const ListenAddress& address);

// Whether only this machine can reach it.
bool IsLoopback(const ListenAddress& address);

// Accepts a port's connections, on a thread of its own. gRPC 1.51 could do that itself, but never
// accepts another once the process has run out of descriptors.
class Listener {
 public:
  // Gets a socket that does not block, and must see to closing it.
  using Handler = std::function<void(int socket)>;

  // Listens on all the addresses of a name. 0.0.0.0 and [::] each mean both families. `limit` may
  // be null, and must outlive the listener.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const ListenAddress& address,
                                                         ConnectionLimit* limit, Handler handler);
  // Closes the port, but not its connections.
  ~Listener();

  // With the real port, where 0 was asked for.
  const ListenAddress& address() const { return address_; }

 private:
  Listener() = default;

  void Run(const Handler& handler) const;

  ListenAddress address_;
  ConnectionLimit* limit_ = nullptr;
  std::vector<int> sockets_;
  std::thread thread_;
};

}  // namespace bitsift::api
