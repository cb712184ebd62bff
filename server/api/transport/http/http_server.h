#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "base/replaceable.h"
#include "server/api/transport/connection_limit.h"
#include "server/api/transport/listen_address.h"
#include "server/api/transport/tls.h"

namespace bitsift::api {

struct HttpRequestHead {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  std::string api_key;  // X-Api-Key
  std::string request_id;
  std::string traceparent;
  std::string host;
  std::string origin;
  std::string preflight_headers;  // Access-Control-Request-Headers
  std::string peer;
  std::string certificate;  // the client's, in PEM
  // The server asks for client certificates, and this client gave none. One that gives a bad one
  // gets no further than the handshake.
  bool lacks_certificate = false;
};

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpAnswer {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
  HttpHeaders headers;
};

// The way back to a client whose answer takes time. Thread-safe, and it may outlive the server.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  // Only the body counts in parts after the first. `sent` is called on the server's thread, once
  // the part is written or the client has gone, and the next part must wait for it.
  virtual void Send(HttpAnswer part, bool last, std::function<void()> sent) = 0;

  // Calls `notice` on the server's thread whenever nothing has been written for
  // HttpOptions::keep_alive_interval, until the answer ends.
  virtual void OnSilence(std::function<void()> notice) = 0;

  virtual void Close() = 0;
};

// How to go on with a request whose body is wanted.
struct HttpUpload {
  using OnGone = std::function<void()>;

  size_t max_bytes = 0;
  HttpHeaders headers;  // added to whichever answer comes
  // The answer to a body that is too large (OUT_OF_RANGE), malformed, or one too many.
  std::function<HttpAnswer(const absl::Status&)> refuse;
  // Returns what to call if the client goes before it has the whole answer.
  std::function<OnGone(std::string body, std::shared_ptr<HttpExchange>)> serve;
};

using HttpRoute = std::variant<HttpAnswer, HttpUpload>;

struct HttpOptions {
  ListenAddress address;
  // Each may be null, and must outlive the server.
  const Replaceable<Tls>* tls = nullptr;
  ConnectionLimit* connections = nullptr;
  // For a handshake, for a request to begin, for the rest of it to arrive, and for each part of a
  // response to be read.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // See HttpExchange::OnSilence. 0 is never.
  std::chrono::milliseconds keep_alive_interval{};
};

// HTTP/1.1 on one thread, which no client can hold up.
class HttpServer {
 public:
  // The handler and an upload's functions run on the server's thread, so they must be brief.
  using Handler = std::function<HttpRoute(const HttpRequestHead&)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const HttpOptions& options,
                                                           Handler handler);
  // Closes all connections.
  virtual ~HttpServer() = default;

  // With the real port, where 0 was asked for.
  virtual const ListenAddress& address() const = 0;
};

}  // namespace bitsift::api
