// HTTP requests, over libcurl.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace bitsift::hub {

struct HttpRequest {
  std::string url;
  // Goes only to the scheme, host and port of `url`, wherever redirects lead.
  std::string bearer_token;
  // Certificates to trust, or empty for the system's.
  std::string ca_file;
  std::string ca_folder;
  // The longest time without a byte from the server.
  std::chrono::seconds stall_timeout{};
  // The longest time for everything, or zero for no limit.
  std::chrono::milliseconds total_timeout{};
};

struct HttpResponse {
  // The value of a header, by its name in lower case, or "" if there is none.
  std::string Header(const std::string& name) const;
  // The length of the whole resource, or 0 if the answer does not tell it.
  int64_t ResourceSize() const;
  // How long the server wants to be left alone, by Retry-After or RateLimit. Zero if it does not
  // say.
  absl::Duration RetryAfter() const;

  int status = 0;
  std::map<std::string, std::string> headers;
};

struct HttpRange {
  int64_t start = 0;
  std::optional<int64_t> end;  // One past the last byte.
};

// Takes a piece of a body, its position in the whole resource, and the answer's ResourceSize().
using ByteSink = std::function<absl::Status(std::string_view bytes, int64_t offset, int64_t size)>;
using IsLastAnswer = std::function<bool(const HttpResponse&)>;

// Makes one request at a time, and keeps its connections open for the next.
//
// A request follows redirects, and returns the last response whatever its status. Getting no
// response is DEADLINE_EXCEEDED past a limit, FAILED_PRECONDITION for a bad certificate or URL, and
// otherwise UNAVAILABLE.
class HttpSession {
 public:
  HttpSession();

  // A redirect for which `is_last` holds is not followed.
  absl::StatusOr<HttpResponse> Head(const HttpRequest& request, const IsLastAnswer& is_last);

  // A server may send less than `range`, or the whole resource. Only the body of a success goes to
  // `sink`, and an error from `sink` ends the request.
  absl::StatusOr<HttpResponse> Get(const HttpRequest& request, const HttpRange& range,
                                   const ByteSink& sink);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// `text` as one segment of a URL's path.
std::string UrlEncode(std::string_view text);

}  // namespace bitsift::hub
