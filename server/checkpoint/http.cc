#include "server/checkpoint/http.h"

#include <curl/curl.h>

#include <array>
#include <charconv>
#include <cstdlib>
#include <memory>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace bitsift {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kMaxRedirects = 10;

// The number that follows the first space, as in "HTTP/2 206" and "bytes 10-20/30", or 0.
int64_t NumberAfterSpace(std::string_view text) {
  text.remove_prefix(text.find(' ') + 1);
  int64_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

// One request and its redirects.
class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) {
    // Given the token this way, libcurl keeps it from other origins.
    if (!request.bearer_token.empty()) {
      Set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      Set(CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
    }
    if (const char* bundle = std::getenv("SSL_CERT_FILE"); bundle != nullptr && *bundle != '\0') {
      Set(CURLOPT_CAINFO, bundle);
    }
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
    Set(CURLOPT_LOW_SPEED_TIME, request.stall_limit.count());
    Set(CURLOPT_TIMEOUT_MS, request.time_limit.count());
    // Otherwise a request that has timed out still waits for a silent name server.
    Set(CURLOPT_QUICK_EXIT, 1L);
    Set(CURLOPT_ERRORBUFFER, error_.data());
    Set(CURLOPT_HEADERFUNCTION, &OnHeader);
    Set(CURLOPT_HEADERDATA, this);
  }

  absl::StatusOr<HttpResponse> Head(std::string_view final_header) {
    final_header_ = final_header;
    Set(CURLOPT_NOBODY, 1L);
    return Perform();
  }

  absl::StatusOr<HttpResponse> Get(int64_t offset, const ByteSink& sink) {
    sink_ = sink;
    if (offset > 0) Set(CURLOPT_RANGE, absl::StrFormat("%d-", offset).c_str());
    Set(CURLOPT_WRITEFUNCTION, &OnBody);
    Set(CURLOPT_WRITEDATA, this);
    return Perform();
  }

 private:
  template <typename T>
  void Set(CURLoption option, T value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  absl::StatusOr<HttpResponse> Perform() {
    const CURLcode code = curl_easy_perform(curl_.get());
    RETURN_IF_ERROR(sink_status_);
    if (code == CURLE_OK || has_last_answer_) return response_;
    const char* message = error_[0] != '\0' ? error_.data() : curl_easy_strerror(code);
    if (code == CURLE_OPERATION_TIMEDOUT) return absl::DeadlineExceededError(message);
    return absl::UnavailableError(message);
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
      response_ = {.status = static_cast<int>(NumberAfterSpace(line))};
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string value(line.substr(colon + 1));
      absl::StripAsciiWhitespace(&value);
      response_.headers[absl::AsciiStrToLower(std::string(line.substr(0, colon)))] = value;
    } else {
      // The empty line, after all of an answer's headers.
      offset_ = response_.status == 206 ? NumberAfterSpace(response_.Header("content-range")) : 0;
      has_last_answer_ = !final_header_.empty() && response_.headers.contains(final_header_);
    }
    return !has_last_answer_;
  }

  bool TakeBody(std::string_view bytes) {
    has_last_answer_ = response_.status != 200 && response_.status != 206;
    if (has_last_answer_) return false;
    sink_status_ = sink_(offset_, bytes);
    if (!sink_status_.ok()) return false;
    offset_ += std::ssize(bytes);
    return true;
  }

  std::array<char, CURL_ERROR_SIZE> error_ = {};
  std::string final_header_;
  ByteSink sink_;
  absl::Status sink_status_;
  HttpResponse response_;
  int64_t offset_ = 0;
  bool has_last_answer_ = false;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), &curl_easy_cleanup};
};

}  // namespace

std::string HttpResponse::Header(const std::string& name) const {
  const auto header = headers.find(name);
  return header == headers.end() ? "" : header->second;
}

absl::StatusOr<HttpResponse> HttpHead(const HttpRequest& request, std::string_view final_header) {
  return Transfer(request).Head(final_header);
}

absl::StatusOr<HttpResponse> HttpGet(const HttpRequest& request, int64_t offset,
                                     const ByteSink& sink) {
  return Transfer(request).Get(offset, sink);
}

std::string UrlEncode(std::string_view text) {
  const std::unique_ptr<char, decltype(&curl_free)> encoded(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), &curl_free);
  return encoded.get();
}

}  // namespace bitsift
