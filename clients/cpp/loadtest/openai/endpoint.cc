#include "clients/cpp/loadtest/openai/endpoint.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "clients/cpp/channel.h"
#include "clients/cpp/client.h"

namespace bitsift {
namespace {

// Empty if the URL has no such part.
std::string UrlPart(CURLU* url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, flags) != CURLUE_OK) return "";
  const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
  return text;
}

std::string BasePath(absl::string_view path) {
  path = absl::StripSuffix(path, "/");
  if (path.empty()) return "/v1";
  if (absl::ConsumeSuffix(&path, "/completions")) absl::ConsumeSuffix(&path, "/chat");
  return std::string(path);
}

void SetPem(CURL* curl, CURLoption option, const std::string& pem) {
  if (pem.empty()) return;
  curl_blob blob = {const_cast<char*>(pem.data()), pem.size(), CURL_BLOB_NOCOPY};
  curl_easy_setopt(curl, option, &blob);
}

}  // namespace

absl::StatusOr<ApiEndpoint> ApiEndpoint::Parse(const std::string& url,
                                               const ClientOptions& access) {
  RETURN_IF_ERROR(CheckOptions(access));
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> owner(curl_url(), curl_url_cleanup);
  CURLU* const parts = owner.get();
  const bool is_url = curl_url_set(parts, CURLUPART_URL, url.c_str(), 0) == CURLUE_OK;
  const std::string scheme = UrlPart(parts, CURLUPART_SCHEME);
  if (!is_url || (scheme != "http" && scheme != "https")) {
    return Invalid("--url: expected an http:// or https:// address, such as http://127.0.0.1:8000");
  }
  if (access.tls && scheme == "http") return Invalid("the --tls flags need an https:// --url");

  ApiEndpoint endpoint;
  endpoint.access_ = access;
  endpoint.is_local_ = IsLocalAddress(absl::StrCat(
      UrlPart(parts, CURLUPART_HOST), ":", UrlPart(parts, CURLUPART_PORT, CURLU_DEFAULT_PORT)));
  if (const std::string query = UrlPart(parts, CURLUPART_QUERY); !query.empty()) {
    endpoint.query_ = "?" + query;
  }
  const std::string path = BasePath(UrlPart(parts, CURLUPART_PATH));
  const auto base_without = [&](std::initializer_list<CURLUPart> dropped) {
    for (const CURLUPart part : dropped) curl_url_set(parts, part, nullptr, 0);
    return absl::StrCat(absl::StripSuffix(UrlPart(parts, CURLUPART_URL), "/"), path);
  };
  endpoint.base_ = base_without({CURLUPART_PATH, CURLUPART_QUERY, CURLUPART_FRAGMENT});
  endpoint.name_ = base_without({CURLUPART_USER, CURLUPART_PASSWORD});

  curl_slist* headers = curl_slist_append(nullptr, "Content-Type: application/json");
  // Otherwise a large request would wait for the server's leave to send its body.
  headers = curl_slist_append(headers, "Expect:");
  if (endpoint.has_key()) {
    headers = curl_slist_append(headers, ("Authorization: Bearer " + access.api_key).c_str());
  }
  endpoint.headers_.reset(headers, curl_slist_free_all);
  return endpoint;
}

CurlHandle ApiEndpoint::NewRequest(const std::string& route, double timeout) const {
  CurlHandle handle(curl_easy_init(), curl_easy_cleanup);
  CURL* const curl = handle.get();
  curl_easy_setopt(curl, CURLOPT_URL, absl::StrCat(base_, "/", route, query_).c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers_.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "bitsift");
  // As OpenAI's clients do. Over HTTP/2, a server's limit on streams would queue requests unseen.
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, static_cast<long>(std::ceil(timeout * 1000)));
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  // Otherwise a request that has timed out still waits for a silent name server.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
  // Through $http_proxy, such an address would name the proxy's own machine.
  if (is_local_) curl_easy_setopt(curl, CURLOPT_PROXY, "");
  // The system's folder of authorities would be trusted beside --tls-ca. It also keeps libcurl from
  // caching the system's bundle, which takes longer to read than a handshake does.
  curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
  if (access_.tls) {
    SetPem(curl, CURLOPT_CAINFO_BLOB, access_.tls->ca);
    SetPem(curl, CURLOPT_SSLCERT_BLOB, access_.tls->certificate);
    SetPem(curl, CURLOPT_SSLKEY_BLOB, access_.tls->key);
  }
  return handle;
}

}  // namespace bitsift
