// The only file that sees Boost, which is slow to compile.
#include "server/api/transport/http/http_server.h"

#include <openssl/pem.h>

#include <array>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <optional>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/locks.h"
#include "base/refusal.h"
#include "base/status.h"
#include "server/api/transport/listener.h"
#include "server/serving/calls/limits.h"

namespace bitsift::api {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Error = boost::system::error_code;
using Tcp = asio::ip::tcp;
// One type for every handler, so that each of Asio's operations is compiled once.
using Completion = std::function<void(Error, size_t)>;

constexpr unsigned kHttp11 = 11;

std::string SerializeHead(const http::response_header<>& head) {
  const http::fields::writer writer(head, kHttp11, head.result_int());
  return boost::beast::buffers_to_string(writer.get());
}

// The caller adds the header that says where the body ends.
http::response_header<> HeadOf(const HttpAnswer& answer, bool keep_alive) {
  http::response_header<> head;
  head.result(answer.status);
  head.set(http::field::content_type, answer.content_type);
  head.set(http::field::connection, keep_alive ? "keep-alive" : "close");
  for (const auto& [name, value] : answer.headers) head.insert(name, value);
  return head;
}

std::string SerializeWhole(const HttpAnswer& answer, bool with_body, bool keep_alive) {
  http::response_header<> head = HeadOf(answer, keep_alive);
  head.set(http::field::content_length, std::to_string(answer.body.size()));
  std::string bytes = SerializeHead(head);
  if (with_body) bytes += answer.body;
  return bytes;
}

// An empty chunk would end the body, so empty data gives none.
std::string SerializeChunk(const std::string& data, bool last) {
  std::string bytes;
  if (!data.empty()) bytes = boost::beast::buffers_to_string(http::make_chunk(asio::buffer(data)));
  if (last) bytes += boost::beast::buffers_to_string(http::make_chunk_last());
  return bytes;
}

HttpAnswer AnswerToBadHead(const Error& error) {
  if (error == http::error::header_limit) {
    return {.status = 431,
            .body = absl::StrFormat("the headers are over the limit of %d KiB\n",
                                    serving::kMaxHeaderBytes >> 10)};
  }
  return {.status = 400, .body = "expected an HTTP/1.1 request: " + error.message() + "\n"};
}

// In PEM, as gRPC gives it, so that a client is the same caller on both ports. Empty if it has
// none.
std::string PeerCertificate(const SSL* connection) {
  const X509* certificate = SSL_get0_peer_certificate(connection);
  if (certificate == nullptr) return "";
  const std::unique_ptr<BIO, decltype(&BIO_free)> pem(BIO_new(BIO_s_mem()), BIO_free);
  if (pem == nullptr || PEM_write_bio_X509(pem.get(), certificate) != 1) return "";
  char* data = nullptr;
  const size_t size = BIO_get_mem_data(pem.get(), &data);
  return {data, size};
}

class Connection;

// Takes work to the server's thread, for as long as there is one.
struct Mailbox {
  void Post(std::function<void()> work) {
    const MutexLock lock(mutex);
    if (io != nullptr) asio::post(*io, std::move(work));
  }

  Mutex mutex;
  asio::io_context* io ABSL_GUARDED_BY(mutex) = nullptr;
};

// What a server's connections share. Only the server's thread uses it, but for the mailbox.
struct HttpState {
  HttpOptions options;
  HttpServer::Handler handler;
  size_t receiving_bytes = 0;
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
};

// A connection lives for as long as one of its reads or writes is under way.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Tcp::socket socket, asio::ssl::context* tls, HttpState& state)
      : state_(state),
        socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        silence_timer_(socket_.get_executor()) {
    if (tls != nullptr) tls_.emplace(socket_, *tls);
  }

  ~Connection() { Close(); }

  void Start() {
    if (!tls_) return AwaitRequest();
    RestartTimeout();
    tls_->async_handshake(asio::ssl::stream_base::server, [self = shared_from_this()](Error error) {
      if (!error) self->AwaitRequest();
    });
  }

  void Close() {
    if (!socket_.is_open()) return;
    CountBody(0);
    Error ignored;
    std::ignore = socket_.close(ignored);
    if (const HttpUpload::OnGone on_gone = std::exchange(on_gone_, nullptr)) on_gone();
  }

 private:
  enum class Phase { kReceiving, kAnswering, kClosing };

  class Exchange final : public HttpExchange {
   public:
    explicit Exchange(Connection& connection)
        : mailbox_(connection.state_.mailbox), connection_(connection.weak_from_this()) {}

    void Send(HttpAnswer part, bool last, std::function<void()> sent) override {
      mailbox_->Post(
          [weak = connection_, part = std::move(part), last, sent = std::move(sent)]() mutable {
            const auto connection = weak.lock();
            if (connection == nullptr || !connection->socket_.is_open()) return sent();
            connection->SendPart(part, last, std::move(sent));
          });
    }

    void OnSilence(std::function<void()> notice) override {
      mailbox_->Post([weak = connection_, notice = std::move(notice)]() mutable {
        if (const auto connection = weak.lock()) connection->WatchForSilence(std::move(notice));
      });
    }

    void Close() override {
      mailbox_->Post([weak = connection_] {
        if (const auto connection = weak.lock()) connection->Close();
      });
    }

   private:
    std::shared_ptr<Mailbox> mailbox_;
    std::weak_ptr<Connection> connection_;
  };

  // Every write moves the deadline, and moving a timer can take a system call. So the timer is left
  // to expire, which is never after the deadline, and is then set again.
  void RestartTimeout() {
    deadline_ = std::chrono::steady_clock::now() + state_.options.timeout;
    if (!timer_is_set_) SetTimer();
  }

  void StopTimeout() { deadline_.reset(); }

  void SetTimer() {
    timer_is_set_ = true;
    timer_.expires_at(*deadline_);
    timer_.async_wait([weak = weak_from_this()](Error /*error*/) {
      if (const auto self = weak.lock()) self->OnTimer();
    });
  }

  void OnTimer() {
    timer_is_set_ = false;
    if (!deadline_) return;
    if (std::chrono::steady_clock::now() >= *deadline_) return Close();
    SetTimer();
  }

  void WatchForSilence(std::function<void()> notice) {
    if (state_.options.keep_alive_interval.count() == 0) return;
    on_silence_ = std::move(notice);
    SetSilenceTimer();
  }

  // As with the timeout, a write leaves the timer alone.
  void SetSilenceTimer() {
    silence_timer_.expires_at(silent_since_ + state_.options.keep_alive_interval);
    silence_timer_.async_wait([weak = weak_from_this()](Error cancelled) {
      if (const auto self = weak.lock(); self && !cancelled) self->OnSilenceTimer();
    });
  }

  void OnSilenceTimer() {
    if (!on_silence_) return;
    const auto now = std::chrono::steady_clock::now();
    if (now - silent_since_ >= state_.options.keep_alive_interval) {
      silent_since_ = now;
      on_silence_();
    }
    SetSilenceTimer();
  }

  void CountBody(size_t bytes) {
    state_.receiving_bytes += bytes - std::exchange(body_bytes_, bytes);
  }

  void Read() {
    if (std::exchange(reading_, true)) return;
    Completion next = [self = shared_from_this()](Error error, size_t bytes) {
      self->reading_ = false;
      if (!self->socket_.is_open()) return;
      if (error) return self->OnEndOfRequests();
      self->OnRead(bytes);
    };
    if (tls_) return tls_->async_read_some(asio::buffer(chunk_), std::move(next));
    socket_.async_read_some(asio::buffer(chunk_), std::move(next));
  }

  // Calls `done` even if the write fails.
  void Write(std::string bytes, std::function<void()> done) {
    RestartTimeout();
    sending_ = std::move(bytes);
    Completion next = [self = shared_from_this(), done = std::move(done)](Error error, size_t) {
      self->sending_ = std::string();
      if (error) self->Close();
      done();
    };
    if (tls_) return asio::async_write(*tls_, asio::buffer(sending_), std::move(next));
    asio::async_write(socket_, asio::buffer(sending_), std::move(next));
  }

  void AwaitRequest() {
    RestartTimeout();
    phase_ = Phase::kReceiving;
    header_bytes_ = 0;
    parser_.emplace();
    parser_->header_limit(serving::kMaxHeaderBytes);
    parser_->body_limit(UINT64_MAX);  // Each route has its own.
    Parse();
  }

  // An eviction ends them too. A client that is slow with its first request may yet read the
  // answer.
  void OnEndOfRequests() {
    if (phase_ != Phase::kReceiving || has_routed_) return Close();
    phase_ = Phase::kClosing;
    const HttpAnswer answer = {.status = 408, .body = "no whole request came in time\n"};
    Write(SerializeWhole(answer, /*with_body=*/true, /*keep_alive=*/false), [this] { Close(); });
  }

  void OnRead(size_t bytes) {
    const bool begins_request =
        phase_ == Phase::kReceiving && header_bytes_ == 0 && received_.empty();
    if (begins_request) RestartTimeout();
    if (phase_ != Phase::kClosing) received_.append(chunk_.data(), bytes);
    if (phase_ == Phase::kReceiving) return Parse();
    // Reading goes on during an answer, since that is how a client is seen to go.
    constexpr size_t kMaxPipelinedBytes = size_t{256} << 10;
    if (received_.size() > kMaxPipelinedBytes) return Close();
    Read();
  }

  void Parse() {
    Error error;
    while (!error && !received_.empty() && !parser_->is_done()) {
      const size_t parsed = parser_->put(asio::buffer(received_), error);
      received_.erase(0, parsed);
      if (upload_) continue;
      // Beast counts only what it is given at one time.
      header_bytes_ += parsed;
      if (header_bytes_ > serving::kMaxHeaderBytes) error = http::error::header_limit;
      if (!error && parser_->is_header_done()) return Route();
    }
    if (error == http::error::need_more) error = {};
    if (!upload_ && error) return Answer(AnswerToBadHead(error), /*keep_alive=*/false);
    if (!upload_) return Read();
    if (const absl::Status fits = CheckBody(error); !fits.ok()) return Refuse(fits);
    if (parser_->is_done()) return Serve();
    Read();
  }

  void Route() {
    has_routed_ = true;
    const auto& message = parser_->get();
    const auto target = message.target();
    const bool wants_certificate = tls_ && !state_.options.tls->Get()->client_authorities.empty();
    const std::string certificate = tls_ ? PeerCertificate(tls_->native_handle()) : "";
    HttpRoute route = state_.handler(
        {.method = std::string(message.method_string()),
         .path = std::string(target.substr(0, target.find('?'))),
         .authorization = std::string(message[http::field::authorization]),
         .api_key = std::string(message["x-api-key"]),
         .request_id = std::string(message["x-request-id"]),
         .traceparent = std::string(message["traceparent"]),
         .host = std::string(message[http::field::host]),
         .origin = std::string(message[http::field::origin]),
         .preflight_headers = std::string(message[http::field::access_control_request_headers]),
         .peer = Peer(),
         .certificate = certificate,
         .lacks_certificate = wants_certificate && certificate.empty()});
    if (const auto* answer = std::get_if<HttpAnswer>(&route)) {
      // If a body is unread, the next bytes are no request, so the connection must close.
      return Answer(*answer, message.keep_alive() && parser_->is_done());
    }
    upload_ = std::get<HttpUpload>(std::move(route));
    // Checked now, before the parser reserves memory for the announced length.
    if (const absl::Status fits = CheckBody({}); !fits.ok()) return Refuse(fits);
    if (!absl::EqualsIgnoreCase(std::string(message[http::field::expect]), "100-continue"))
      return Parse();
    http::response_header<> go_on;
    go_on.result(http::status::continue_);
    Write(SerializeHead(go_on), [this] {
      if (socket_.is_open()) Parse();
    });
  }

  std::string Peer() const {
    Error error;
    const Tcp::endpoint peer = socket_.remote_endpoint(error);
    return error ? "" : ListenAddress{peer.address().to_string(), peer.port()}.ToString();
  }

  absl::Status CheckBody(const Error& error) {
    if (error) {
      return WithReason(Invalid("the request's body is malformed: %s", error.message()),
                        reason::kMalformedRequest);
    }
    CountBody(parser_->get().body().size() + (parser_->is_done() ? 0 : received_.size()));
    if (parser_->content_length().value_or(body_bytes_) > upload_->max_bytes) {
      return absl::OutOfRangeError(
          absl::StrFormat("the request is over the limit of %d KiB", upload_->max_bytes >> 10));
    }
    // The number of connections bounds the small ones, so large ones need not keep those out.
    if (state_.receiving_bytes <= serving::kMaxReceivingBytes ||
        body_bytes_ <= serving::kMaxHeaderBytes)
      return absl::OkStatus();
    return absl::ResourceExhaustedError("too many large requests are arriving; try again later");
  }

  void Refuse(const absl::Status& cause) {
    HttpAnswer answer = upload_->refuse(cause);
    answer.headers.insert(answer.headers.end(), upload_->headers.begin(), upload_->headers.end());
    Answer(answer, /*keep_alive=*/false);
  }

  void Answer(const HttpAnswer& answer, bool keep_alive) {
    phase_ = Phase::kAnswering;
    upload_.reset();
    std::string().swap(parser_->get().body());
    CountBody(0);
    Write(SerializeWhole(answer, parser_->get().method() != http::verb::head, keep_alive),
          [this, keep_alive] { EndAnswer(keep_alive); });
  }

  void Serve() {
    phase_ = Phase::kAnswering;
    StopTimeout();
    CountBody(0);
    sent_head_ = false;
    silent_since_ = std::chrono::steady_clock::now();
    added_headers_ = std::move(upload_->headers);
    on_gone_ = std::exchange(upload_, std::nullopt)
                   ->serve(std::move(parser_->get().body()), std::make_shared<Exchange>(*this));
    Read();
  }

  void SendPart(HttpAnswer& part, bool last, std::function<void()> sent) {
    silent_since_ = std::chrono::steady_clock::now();
    if (last) on_silence_ = nullptr;
    const bool first = !std::exchange(sent_head_, true);
    if (first)
      part.headers.insert(part.headers.end(), added_headers_.begin(), added_headers_.end());
    // HTTP/1.0 has no chunks, so its stream ends with the connection.
    const bool has_chunks = parser_->get().version() > 10;
    const bool keep_alive = parser_->get().keep_alive() && has_chunks;
    std::string bytes;
    if (first && last) {
      bytes = SerializeWhole(part, /*with_body=*/true, keep_alive);
    } else {
      bytes = has_chunks ? SerializeChunk(part.body, last) : std::move(part.body);
      if (first) {
        http::response_header<> head = HeadOf(part, keep_alive);
        if (has_chunks) head.set(http::field::transfer_encoding, "chunked");
        bytes.insert(0, SerializeHead(head));
      }
    }
    Write(std::move(bytes), [this, last, keep_alive, sent = std::move(sent)] {
      StopTimeout();
      sent();
      if (last) EndAnswer(keep_alive);
    });
  }

  void EndAnswer(bool keep_alive) {
    if (!socket_.is_open()) return;
    on_gone_ = nullptr;
    if (keep_alive) return AwaitRequest();
    // Closing with bytes unread would reset the connection, and the client might lose the response.
    phase_ = Phase::kClosing;
    received_.clear();
    RestartTimeout();
    Error ignored;
    std::ignore = socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    Read();
  }

  HttpState& state_;
  Tcp::socket socket_;
  std::optional<asio::ssl::stream<Tcp::socket&>> tls_;
  asio::steady_timer timer_;
  bool timer_is_set_ = false;
  std::optional<std::chrono::steady_clock::time_point> deadline_;  // none while the server works
  asio::steady_timer silence_timer_;
  std::chrono::steady_clock::time_point silent_since_;
  std::function<void()> on_silence_;
  Phase phase_ = Phase::kReceiving;

  bool has_routed_ = false;
  bool reading_ = false;
  std::array<char, 4096> chunk_{};
  std::string received_;
  std::optional<http::request_parser<http::string_body>> parser_;
  size_t header_bytes_ = 0;
  std::optional<HttpUpload> upload_;  // while its body arrives
  size_t body_bytes_ = 0;

  HttpUpload::OnGone on_gone_;
  HttpHeaders added_headers_;
  bool sent_head_ = false;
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
  // Without a session context, OpenSSL refuses a client that resumes its session.
  constexpr std::array<unsigned char, 1> kSessionContext = {1};
  SSL_CTX_set_session_id_context(context.native_handle(), kSessionContext.data(), 1);
  return context;
}

class AsioServer final : public HttpServer {
 public:
  AsioServer(const HttpOptions& options, Handler handler) : state_{options, std::move(handler)} {
    UpdateTls();
    const MutexLock lock(state_.mailbox->mutex);
    state_.mailbox->io = &io_;
    thread_ = std::jthread([this] { io_.run(); });
  }

  ~AsioServer() override {
    listener_.reset();
    const MutexLock lock(state_.mailbox->mutex);
    state_.mailbox->io = nullptr;
    io_.stop();
  }

  absl::Status Listen() {
    ASSIGN_OR_RETURN(
        listener_,
        Listener::Start(state_.options.address, state_.options.connections, [this](int descriptor) {
          asio::post(io_, [this, descriptor] { Adopt(descriptor); });
        }));
    return absl::OkStatus();
  }

  const ListenAddress& address() const override { return listener_->address(); }

 private:
  // Connections keep the context that they began with, since OpenSSL counts its references.
  void UpdateTls() {
    if (state_.options.tls == nullptr) return;
    std::shared_ptr<const Tls> files = state_.options.tls->Get();
    if (files == tls_files_) return;
    tls_.emplace(MakeTlsContext(*files));
    tls_files_ = std::move(files);
  }

  void Adopt(int descriptor) {
    Tcp::socket socket(io_);
    // The family matters only to calls that make a socket.
    if (Error error; socket.assign(Tcp::v6(), descriptor, error)) {
      close(descriptor);
      return;
    }
    // A stream's parts are small, and each should go at once.
    Error ignored;
    std::ignore = socket.set_option(Tcp::no_delay(true), ignored);
    try {
      UpdateTls();
    } catch (const boost::system::system_error&) {
      // Tls::Read has had OpenSSL try these files, so only a lack of memory leads here.
      return;
    }
    std::make_shared<Connection>(std::move(socket), tls_ ? &*tls_ : nullptr, state_)->Start();
  }

  HttpState state_;
  std::shared_ptr<const Tls> tls_files_;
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

}  // namespace bitsift::api
