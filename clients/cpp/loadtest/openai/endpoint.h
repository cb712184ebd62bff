#pragma once

#include <curl/curl.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "clients/cpp/client_options.h"

namespace bitsift {

using CurlHandle = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;

// Where an OpenAI-compatible API is, and how to be let in.
class ApiEndpoint {
 public:
  // `url` is the API's base, or one of its routes for completions. With no path, the base is /v1.
  static absl::StatusOr<ApiEndpoint> Parse(const std::string& url, const ClientOptions& access);

  // The base, for people to read: without a user, a password or a query.
  const std::string& name() const { return name_; }
  bool has_key() const { return !access_.api_key.empty(); }

  // A GET of `route`, such as "models", which follows no redirect. It must not outlive the
  // endpoint.
  CurlHandle NewRequest(const std::string& route, double timeout) const;

 private:
  ApiEndpoint() = default;

  std::string name_;
  std::string base_;
  std::string query_;  // with its question mark, or empty
  bool is_local_ = false;
  ClientOptions access_;
  std::shared_ptr<curl_slist> headers_;
};

}  // namespace bitsift
