#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/listen_address.h"
#include "server/api/tls.h"

namespace bitsift {

struct HttpCall {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  // The server asks for client certificates, and this client gave none. One that gives a bad one
  // gets no further than the handshake.
  bool lacks_certificate = false;
};

struct HttpAnswer {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
  std::vector<std::pair<std::string, std::string>> headers;
};

struct HttpOptions {
  ListenAddress address;
  std::optional<Tls> tls;
  int max_connections = 1024;  // A new one then closes that which has been idle longest.
  // For a handshake, for each request to arrive, and for each response to be read.
  std::chrono::milliseconds patience = std::chrono::seconds(30);
};

// HTTP/1.1 on one thread, which no client can hold up.
class HttpServer {
 public:
  // Runs on that thread, so it must be brief.
  using Handler = std::function<HttpAnswer(const HttpCall&)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const HttpOptions& options,
                                                           Handler handler);
  // Closes all connections.
  virtual ~HttpServer() = default;

  // With the real port, where 0 was asked for.
  virtual const ListenAddress& address() const = 0;
};

}  // namespace bitsift
