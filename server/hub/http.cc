#include "server/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace bitsift::hub {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kMaxRedirects = 10;

// The number that follows the first `mark`, as in "HTTP/2 206" and "bytes 10-20/30", or 0.
int64_t NumberAfter(std::string_view mark, std::string_view text) {
  const size_t at = text.find(mark);
  if (at == std::string_view::npos) return 0;
  int64_t number = 0;
  std::from_chars(text.begin() + at + mark.size(), text.end(), number);
  return std::max<int64_t>(number, 0);
}

absl::StatusCode StatusCodeOf(CURLcode code) {
  switch (code) {
    case CURLE_OPERATION_TIMEDOUT: return absl::StatusCode::kDeadlineExceeded;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_TOO_MANY_REDIRECTS:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT: return absl::StatusCode::kFailedPrecondition;
    default: return absl::StatusCode::kUnavailable;
  }
}

// One request and its redirects.
class Transfer {
 public:
  Transfer(CURL* curl, const HttpRequest& request) : curl_(curl) {
    // With CURLOPT_XOAUTH2_BEARER, libcurl does not send the token to other origins after a
    // redirect.
    if (!request.bearer_token.empty()) {
      Set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      Set(CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
    }
    if (!request.ca_file.empty()) Set(CURLOPT_CAINFO, request.ca_file.c_str());
    if (!request.ca_folder.empty()) Set(CURLOPT_CAPATH, request.ca_folder.c_str());
    Set(CURLOPT_URL, request.url.c_str());
    Set(CURLOPT_USERAGENT, "bitsift");
    Set(CURLOPT_ACCEPT_ENCODING, "identity");
    Set(CURLOPT_PROTOCOLS_STR, "http,https");
    Set(CURLOPT_FOLLOWLOCATION, 1L);
    Set(CURLOPT_MAXREDIRS, kMaxRedirects);
    Set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    Set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    Set(CURLOPT_LOW_SPEED_TIME, request.stall_timeout.count());
    Set(CURLOPT_TIMEOUT_MS, request.total_timeout.count());
    // Otherwise a request that has timed out still waits for a silent name server.
    Set(CURLOPT_QUICK_EXIT, 1L);
    Set(CURLOPT_ERRORBUFFER, error_.data());
    Set(CURLOPT_HEADERFUNCTION, &OnHeader);
    Set(CURLOPT_HEADERDATA, this);
  }

  // libcurl's options point into this object.
  ~Transfer() { curl_easy_reset(curl_); }

  absl::StatusOr<HttpResponse> Head(const IsLastAnswer& is_last) {
    is_last_ = is_last;
    Set(CURLOPT_NOBODY, 1L);
    return Perform();
  }

  absl::StatusOr<HttpResponse> Get(const HttpRange& range, const ByteSink& sink) {
    sink_ = sink;
    if (range.start > 0 || range.end) {
      const std::string last = range.end ? std::to_string(*range.end - 1) : "";
      Set(CURLOPT_RANGE, absl::StrFormat("%d-%s", range.start, last).c_str());
    }
    Set(CURLOPT_WRITEFUNCTION, &OnBody);
    Set(CURLOPT_WRITEDATA, this);
    return Perform();
  }

 private:
  template <typename T>
  void Set(CURLoption option, T value) {
    curl_easy_setopt(curl_, option, value);
  }

  absl::StatusOr<HttpResponse> Perform() {
    const CURLcode code = curl_easy_perform(curl_);
    RETURN_IF_ERROR(sink_status_);
    if (code == CURLE_OK || has_last_answer_) return response_;
    const char* message = error_[0] != '\0' ? error_.data() : curl_easy_strerror(code);
    return absl::Status(StatusCodeOf(code), message);
  }

  // The callbacks end the transfer by returning less than `size`.
  static size_t OnHeader(char* data, size_t /*one*/, size_t size, void* transfer) {
    return static_cast<Transfer*>(transfer)->TakeHeader({data, size}) ? size : 0;
  }

  static size_t OnBody(char* data, size_t /*one*/, size_t size, void* transfer) {
    return static_cast<Transfer*>(transfer)->TakeBody({data, size}) ? size : 0;
  }

  bool TakeHeader(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response_ = {.status = static_cast<int>(NumberAfter(" ", line))};
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string value(line.substr(colon + 1));
      absl::StripAsciiWhitespace(&value);
      response_.headers[absl::AsciiStrToLower(std::string(line.substr(0, colon)))] = value;
    } else {
      // The empty line, after all of an answer's headers.
      offset_ = response_.status == 206 ? NumberAfter(" ", response_.Header("content-range")) : 0;
      size_ = response_.ResourceSize();
      has_last_answer_ = response_.status / 100 == 3 && is_last_ && is_last_(response_);
    }
    return !has_last_answer_;
  }

  bool TakeBody(std::string_view bytes) {
    has_last_answer_ = response_.status != 200 && response_.status != 206;
    if (has_last_answer_) return false;
    sink_status_ = sink_(bytes, offset_, size_);
    if (!sink_status_.ok()) return false;
    offset_ += std::ssize(bytes);
    return true;
  }

  CURL* const curl_;
  std::array<char, CURL_ERROR_SIZE> error_ = {};
  IsLastAnswer is_last_;
  ByteSink sink_;
  absl::Status sink_status_;
  HttpResponse response_;
  int64_t offset_ = 0;
  int64_t size_ = 0;
  bool has_last_answer_ = false;
};

}  // namespace

std::string HttpResponse::Header(const std::string& name) const {
  const auto header = headers.find(name);
  return header == headers.end() ? "" : header->second;
}

int64_t HttpResponse::ResourceSize() const {
  const std::string encoding = Header("content-encoding");
  if (!encoding.empty() && encoding != "identity") return 0;
  if (status == 206) return NumberAfter("/", Header("content-range"));
  return status == 200 ? NumberAfter("", Header("content-length")) : 0;
}

absl::Duration HttpResponse::RetryAfter() const {
  // As in `"resolvers";r=0;t=55`: no request remains for the next 55 seconds.
  const std::string limit = absl::StrReplaceAll(Header("ratelimit"), {{" ", ""}});
  const int64_t reset = status == 429 ? NumberAfter(";r=0;t=", limit) : 0;
  const std::string text = Header("retry-after");
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(text, &seconds)) {
    seconds = curl_getdate(text.c_str(), nullptr) - std::time(nullptr);
  }
  return absl::Seconds(std::max(seconds, reset));
}

HttpSession::HttpSession() : curl_(curl_easy_init(), &curl_easy_cleanup) {}

absl::StatusOr<HttpResponse> HttpSession::Head(const HttpRequest& request,
                                               const IsLastAnswer& is_last) {
  return Transfer(curl_.get(), request).Head(is_last);
}

absl::StatusOr<HttpResponse> HttpSession::Get(const HttpRequest& request, const HttpRange& range,
                                              const ByteSink& sink) {
  return Transfer(curl_.get(), request).Get(range, sink);
}

std::string UrlEncode(std::string_view text) {
  const std::unique_ptr<char, decltype(&curl_free)> encoded(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), &curl_free);
  return encoded.get();
}

}  // namespace bitsift::hub
