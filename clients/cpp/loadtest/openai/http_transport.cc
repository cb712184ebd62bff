#include "clients/cpp/loadtest/openai/http_transport.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>
#include <unordered_map>
#include <utility>

#include "absl/time/time.h"
#include "base/system/file_descriptor.h"
#include "clients/cpp/loadtest/openai/chunks.h"

namespace bitsift {
namespace {

// One request and its response.
class HttpExchange {
 public:
  HttpExchange(CurlHandle handle, std::string body, LoadTransport::OnEnd on_end)
      : body_(std::move(body)), on_end_(std::move(on_end)), handle_(std::move(handle)) {
    curl_easy_setopt(curl(), CURLOPT_POSTFIELDS, body_.c_str());
    curl_easy_setopt(curl(), CURLOPT_ERRORBUFFER, error_.data());
    curl_easy_setopt(curl(), CURLOPT_WRITEFUNCTION, &OnBody);
    curl_easy_setopt(curl(), CURLOPT_WRITEDATA, this);
    curl_easy_setopt(curl(), CURLOPT_PREREQFUNCTION, &OnSend);
    curl_easy_setopt(curl(), CURLOPT_PREREQDATA, this);
  }

  CURL* curl() const { return handle_.get(); }

  // The status of a transfer that libcurl has ended with `code`.
  absl::Status StatusAfter(CURLcode code) const {
    const int status = HttpStatus();
    if (status != 0 && status != 200) {
      const bool is_refusal = status == 429 || status == 503;
      return {is_refusal ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnknown,
              ErrorMessageIn(start_of_body_)};
    }
    if (!stream_status_.ok()) return stream_status_;
    if (code == CURLE_OK) {
      if (!start_of_body_.starts_with('{') && !start_of_body_.starts_with('<'))
        return absl::OkStatus();
      return absl::DataLossError("expected an event stream, got " + ErrorMessageIn(start_of_body_));
    }
    const char* const cause = error_[0] != '\0' ? error_.data() : curl_easy_strerror(code);
    if (code == CURLE_OPERATION_TIMEDOUT) return absl::DeadlineExceededError(cause);
    return status == 0 ? absl::UnavailableError(cause) : absl::DataLossError(cause);
  }

  void End(absl::Status status) {
    on_end_({.status = std::move(status),
             .reply = std::move(reader_).Finish(),
             .end = SteadySeconds(),
             .http_status = HttpStatus(),
             .resent = sends_ > 1});
  }

 private:
  static constexpr size_t kMaxKeptBytes = 16 << 10;

  int HttpStatus() const {
    long status = 0;
    curl_easy_getinfo(curl(), CURLINFO_RESPONSE_CODE, &status);
    return static_cast<int>(status);
  }

  // Returning less than `size` ends the transfer.
  static size_t OnBody(char* data, size_t /*one*/, size_t size, void* self) {
    auto& exchange = *static_cast<HttpExchange*>(self);
    return exchange.TakeBody({data, size}) ? size : 0;
  }

  bool TakeBody(std::string_view bytes) {
    const bool is_stream = HttpStatus() == 200;
    if (!is_stream || start_of_body_.empty()) start_of_body_ += bytes;
    if (!is_stream) return start_of_body_.size() < kMaxKeptBytes;
    stream_status_ = reader_.Feed(bytes, SteadySeconds());
    return stream_status_.ok();
  }

  // libcurl sends a request again if a connection that it has used before closes with no answer.
  static int OnSend(void* self, char* /*remote_address*/, char* /*local_address*/,
                    int /*remote_port*/, int /*local_port*/) {
    ++static_cast<HttpExchange*>(self)->sends_;
    return CURL_PREREQFUNC_OK;
  }

  const std::string body_;
  const LoadTransport::OnEnd on_end_;
  std::array<char, CURL_ERROR_SIZE> error_ = {};
  std::string start_of_body_;
  ChunkReader reader_;
  absl::Status stream_status_;
  int sends_ = 0;
  const CurlHandle handle_;  // last, since its options point at the other members
};

// libcurl's own polling visits every transfer at each event, which thousands of streams would feel.
// So it gets the sockets that are ready from epoll.
class HttpTransport final : public LoadTransport {
 public:
  HttpTransport(ApiEndpoint endpoint, RequestDialect dialect, FileDescriptor epoll, int max_open)
      : endpoint_(std::move(endpoint)),
        dialect_(std::move(dialect)),
        epoll_(std::move(epoll)),
        max_open_(max_open) {
    curl_multi_setopt(multi_.get(), CURLMOPT_SOCKETFUNCTION, &OnSocket);
    curl_multi_setopt(multi_.get(), CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_.get(), CURLMOPT_MAXCONNECTS, long{max_open});
  }

  int MaxOpen() const override { return max_open_; }

  void Send(const v1::GenerateRequest& request, double timeout, OnEnd on_end) override {
    CurlHandle handle = endpoint_.NewRequest(RouteOf(request), timeout);
    CURL* const curl = handle.get();
    open_.try_emplace(curl, std::move(handle), RequestBody(request, dialect_), std::move(on_end));
    curl_multi_add_handle(multi_.get(), curl);
  }

  void Receive(double seconds) override {
    if (std::exchange(cancelling_, false)) {
      while (!open_.empty()) End(open_.begin()->first, absl::CancelledError("interrupted"));
      return;
    }
    int running = 0;
    std::array<epoll_event, kBurst> events;
    for (const epoll_event& event : std::span(events).first(Wait(seconds, events))) {
      const int ready = ((event.events & EPOLLIN) != 0 ? CURL_CSELECT_IN : 0) |
                        ((event.events & EPOLLOUT) != 0 ? CURL_CSELECT_OUT : 0);
      curl_multi_socket_action(multi_.get(), event.data.fd, ready, &running);
    }
    // New requests start here, and late ones end.
    curl_multi_socket_action(multi_.get(), CURL_SOCKET_TIMEOUT, 0, &running);
    while (const CURLMsg* const done = curl_multi_info_read(multi_.get(), &running)) {
      End(done->easy_handle, open_.at(done->easy_handle).StatusAfter(done->data.result));
    }
  }

  void CancelAll() override { cancelling_ = true; }

 private:
  // Returns the number of `events` that it has filled in.
  int Wait(double seconds, std::span<epoll_event> events) {
    long timer_ms = -1;
    curl_multi_timeout(multi_.get(), &timer_ms);
    if (timer_ms >= 0) seconds = std::min(seconds, timer_ms / 1000.0);
    // epoll's own timeout is in whole milliseconds, which would make requests at a rate late.
    const timespec timeout = absl::ToTimespec(absl::Seconds(seconds));
    pollfd any = {.fd = epoll_.get(), .events = POLLIN};
    if (ppoll(&any, 1, &timeout, nullptr) <= 0) return 0;
    return std::max(0, epoll_wait(epoll_.get(), events.data(), std::ssize(events), 0));
  }

  void End(CURL* curl, absl::Status status) {
    curl_multi_remove_handle(multi_.get(), curl);
    open_.extract(curl).mapped().End(std::move(status));
  }

  static int OnSocket(CURL* /*curl*/, curl_socket_t socket, int wanted, void* self,
                      void* /*socket_data*/) {
    const int epoll = static_cast<HttpTransport*>(self)->epoll_.get();
    epoll_event event = {.data = {.fd = socket}};
    if ((wanted & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
    if ((wanted & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
    if (wanted == CURL_POLL_REMOVE) {
      epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
    } else if (epoll_ctl(epoll, EPOLL_CTL_MOD, socket, &event) != 0) {
      epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event);
    }
    return 0;
  }

  const ApiEndpoint endpoint_;
  const RequestDialect dialect_;
  const FileDescriptor epoll_;
  const int max_open_;
  const std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_{curl_multi_init(),
                                                                     curl_multi_cleanup};
  std::unordered_map<CURL*, HttpExchange> open_;
  bool cancelling_ = false;
};

// Past this many, the generator's own want of a socket would look like the server's failure.
int RaiseSocketLimit() {
  constexpr int kOtherFiles = 32;
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::min<rlim_t>(files.rlim_max, LoadTransport::kMaxOpen + kOtherFiles);
  setrlimit(RLIMIT_NOFILE, &files);
  return std::max(1, static_cast<int>(files.rlim_cur) - kOtherFiles);
}

}  // namespace

absl::StatusOr<std::unique_ptr<LoadTransport>> OpenHttpTransport(ApiEndpoint endpoint,
                                                                 RequestDialect dialect) {
  FileDescriptor epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll.is_open()) return absl::ErrnoToStatus(errno, "cannot watch sockets");
  return std::make_unique<HttpTransport>(std::move(endpoint), std::move(dialect), std::move(epoll),
                                         RaiseSocketLimit());
}

}  // namespace bitsift
