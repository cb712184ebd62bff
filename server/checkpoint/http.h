// HTTP requests, over libcurl.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift {

struct HttpRequest {
  std::string url;
  // Goes only to the scheme, host and port of `url`, wherever redirects lead.
  std::string bearer_token;
  // The longest time without a byte from the server.
  std::chrono::seconds stall_limit{};
  // The longest time for everything, or zero for no limit.
  std::chrono::milliseconds time_limit{};
};

struct HttpResponse {
  // The value of a header, by its name in lower case, or "" if there is none.
  std::string Header(const std::string& name) const;

  int status = 0;
  std::map<std::string, std::string> headers;
};

// Takes a piece of a body, and its position in the whole resource.
using ByteSink = std::function<absl::Status(int64_t offset, std::string_view bytes)>;

// Both follow redirects, and return the last answer whatever its status. Having none is
// DEADLINE_EXCEEDED past a limit, and otherwise UNAVAILABLE.

// An answer that has the header `final_header` counts as the last, even if it is a redirect.
absl::StatusOr<HttpResponse> HttpHead(const HttpRequest& request, std::string_view final_header);

// Asks for the resource from `offset` on, though a server may send it from the start. Only the
// body of a success goes to `sink`, and an error from `sink` ends the request.
absl::StatusOr<HttpResponse> HttpGet(const HttpRequest& request, int64_t offset,
                                     const ByteSink& sink);

// `text` as one segment of a URL's path.
std::string UrlEncode(std::string_view text);

}  // namespace bitsift
