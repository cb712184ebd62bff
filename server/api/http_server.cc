// The only file that sees Boost, which is slow to compile.
#include "server/api/http_server.h"

#include <array>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <list>
#include <thread>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "server/api/limits.h"
#include "server/api/listener.h"

namespace bitsift {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Error = boost::system::error_code;
using Tcp = asio::ip::tcp;
// One type for every handler, so that each of Asio's operations is compiled once.
using Completion = std::function<void(Error, size_t)>;

std::string Serialize(const HttpAnswer& response, bool with_body, bool keep_alive) {
  std::string text = absl::StrFormat(
      "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nContent-Length: %d\r\nConnection: %s\r\n",
      response.status, std::string(http::obsolete_reason(http::int_to_status(response.status))),
      response.content_type, response.body.size(), keep_alive ? "keep-alive" : "close");
  for (const auto& [name, value] : response.headers) {
    absl::StrAppendFormat(&text, "%s: %s\r\n", name, value);
  }
  return text + "\r\n" + (with_body ? response.body : "");
}

HttpAnswer Refusal(const Error& error) {
  if (error == http::error::header_limit) {
    return {.status = 431,
            .body = absl::StrFormat("the headers are over the limit of %d KiB\n",
                                    kMaxHeaderBytes >> 10)};
  }
  return {.status = 400, .body = "expected an HTTP/1.1 request: " + error.message() + "\n"};
}

class Connection;

struct Site {
  HttpOptions options;
  HttpServer::Handler handler;
  std::list<Connection*> connections;  // the one that has gone longest without a request first
};

// It lives for as long as one of its operations is under way.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Tcp::socket socket, asio::ssl::context* tls, Site& site)
      : site_(site),
        place_(site.connections.insert(site.connections.end(), this)),
        socket_(std::move(socket)),
        timer_(socket_.get_executor()) {
    if (tls != nullptr) tls_.emplace(socket_, *tls);
  }

  ~Connection() { Close(); }

  void Start() {
    if (!tls_) return AwaitRequest();
    RestartTimer();
    tls_->async_handshake(asio::ssl::stream_base::server, [self = shared_from_this()](Error error) {
      if (!error) self->AwaitRequest();
    });
  }

  void Close() {
    if (!socket_.is_open()) return;
    site_.connections.erase(place_);
    Error ignored;
    std::ignore = socket_.close(ignored);
  }

 private:
  void RestartTimer() {
    timer_.expires_after(site_.options.patience);
    timer_.async_wait([weak = weak_from_this()](Error error) {
      if (const auto self = weak.lock(); self && !error) self->Close();
    });
  }

  Completion Then(void (Connection::*next)(size_t)) {
    return [self = shared_from_this(), next](Error error, size_t bytes) {
      if (!error && self->socket_.is_open()) (*self.*next)(bytes);
    };
  }

  void Read(void (Connection::*next)(size_t)) {
    if (tls_) return tls_->async_read_some(asio::buffer(chunk_), Then(next));
    socket_.async_read_some(asio::buffer(chunk_), Then(next));
  }

  void Write(const HttpAnswer& response, bool with_body, bool keep_alive) {
    RestartTimer();
    sending_ = Serialize(response, with_body, keep_alive);
    Completion next = Then(keep_alive ? &Connection::OnWritten : &Connection::OnLastWritten);
    if (tls_) return asio::async_write(*tls_, asio::buffer(sending_), std::move(next));
    asio::async_write(socket_, asio::buffer(sending_), std::move(next));
  }

  void AwaitRequest() {
    RestartTimer();
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    OnRead(0);
  }

  void OnRead(size_t bytes) {
    received_.append(chunk_.data(), bytes);
    Error error = http::error::need_more;
    if (!received_.empty()) {
      const size_t parsed = parser_->put(asio::buffer(received_), error);
      received_.erase(0, parsed);
      header_bytes_ += parsed;
    }
    // Beast counts only what it is given at one time.
    if (header_bytes_ > kMaxHeaderBytes) error = http::error::header_limit;
    if (error == http::error::need_more) return Read(&Connection::OnRead);
    if (error) return Write(Refusal(error), /*with_body=*/true, /*keep_alive=*/false);
    header_bytes_ = 0;
    Answer(parser_->get());
  }

  void Answer(const http::request<http::empty_body>& message) {
    site_.connections.splice(site_.connections.end(), site_.connections, place_);
    const auto target = message.target();
    const bool wants_certificate = tls_ && !site_.options.tls->client_authorities.empty();
    const HttpCall request = {
        .method = std::string(message.method_string()),
        .path = std::string(target.substr(0, target.find('?'))),
        .authorization = std::string(message[http::field::authorization]),
        .lacks_certificate =
            wants_certificate && SSL_get0_peer_certificate(tls_->native_handle()) == nullptr};
    // No route reads a body, and what follows one that is unread is no request.
    Write(site_.handler(request), request.method != "HEAD",
          message.keep_alive() && parser_->is_done());
  }

  void OnWritten(size_t /*bytes*/) { AwaitRequest(); }

  // Closing with bytes unread would reset the connection, and the client might lose the response.
  void OnLastWritten(size_t /*bytes*/) {
    Error ignored;
    std::ignore = socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    Discard(0);
  }

  void Discard(size_t /*bytes*/) { Read(&Connection::Discard); }

  Site& site_;
  const std::list<Connection*>::iterator place_;  // valid while the socket is open
  Tcp::socket socket_;
  std::optional<asio::ssl::stream<Tcp::socket&>> tls_;
  asio::steady_timer timer_;
  std::optional<http::request_parser<http::empty_body>> parser_;
  std::array<char, 4096> chunk_{};
  std::string received_;
  size_t header_bytes_ = 0;
  std::string sending_;
};

// Throws, as Asio does.
asio::ssl::context MakeTlsContext(const Tls& tls) {
  asio::ssl::context context(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(context.native_handle(), TLS1_2_VERSION);
  context.use_certificate_chain(asio::buffer(tls.certificate));
  context.use_private_key(asio::buffer(tls.key), asio::ssl::context::pem);
  if (tls.client_authorities.empty()) return context;
  context.add_certificate_authority(asio::buffer(tls.client_authorities));
  // A client may give no certificate, since probes have none.
  context.set_verify_mode(asio::ssl::verify_peer);
  // Without one, a client that resumes its session is refused.
  constexpr std::array<unsigned char, 1> kSessionContext = {1};
  SSL_CTX_set_session_id_context(context.native_handle(), kSessionContext.data(), 1);
  return context;
}

class AsioServer final : public HttpServer {
 public:
  AsioServer(const HttpOptions& options, Handler handler) : site_{options, std::move(handler)} {
    if (options.tls) tls_.emplace(MakeTlsContext(*options.tls));
    thread_ = std::jthread([this] { io_.run(); });
  }

  ~AsioServer() override {
    listener_.reset();
    io_.stop();
  }

  absl::Status Listen() {
    ASSIGN_OR_RETURN(listener_, Listener::Start(site_.options.address, [this](int descriptor) {
                       asio::post(io_, [this, descriptor] { Adopt(descriptor); });
                     }));
    return absl::OkStatus();
  }

  const ListenAddress& address() const override { return listener_->address(); }

 private:
  void Adopt(int descriptor) {
    Tcp::socket socket(io_);
    // The family matters only to calls that make a socket.
    if (Error error; socket.assign(Tcp::v6(), descriptor, error)) {
      close(descriptor);
      return;
    }
    // Refusing the newcomer would let idle clients keep a probe out.
    if (std::ssize(site_.connections) >= site_.options.max_connections) {
      site_.connections.front()->Close();
    }
    std::make_shared<Connection>(std::move(socket), tls_ ? &*tls_ : nullptr, site_)->Start();
  }

  Site site_;
  std::optional<asio::ssl::context> tls_;
  asio::io_context io_;  // owns the connections
  asio::executor_work_guard<asio::io_context::executor_type> keep_running_{io_.get_executor()};
  std::jthread thread_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const HttpOptions& options,
                                                              Handler handler) {
  try {
    auto server = std::make_unique<AsioServer>(options, std::move(handler));
    RETURN_IF_ERROR(server->Listen());
    return server;
  } catch (const boost::system::system_error& error) {
    return Invalid("cannot serve HTTP: %s", error.what());
  }
}

}  // namespace bitsift
