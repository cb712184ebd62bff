#include <curl/curl.h>

#include <chrono>
#include <memory>

#include "base/status.h"
#include "clients/cpp/commands.h"
#include "clients/cpp/connect.h"

namespace bitsift {
namespace {

using std::chrono::milliseconds;

absl::StatusOr<bool> AskGrpc(const std::string& server, const AccessFlags& access, bool verify,
                             bool live, milliseconds timeout) {
  ASSIGN_OR_RETURN(ClientOptions options, ReadAccess(access));
  if (options.tls) options.tls->verify_server = verify;
  ASSIGN_OR_RETURN(const Client client, Client::Create(server, options));
  absl::StatusOr<bool> healthy =
      client.CheckHealth(live ? Probe::kLiveness : Probe::kReadiness, {.timeout = timeout});
  RETURN_IF_ERROR(Explain(healthy.status(), server, access));
  return healthy;
}

size_t Discard(char* /*data*/, size_t size, size_t count, void* /*user*/) { return size * count; }

absl::StatusOr<bool> AskHttpsUnverified(const std::string& server, bool live,
                                        milliseconds timeout) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  const std::string url = absl::StrFormat("https://%s/%s", server, live ? "livez" : "readyz");
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_PROXY, "");
  curl_easy_setopt(curl.get(), CURLOPT_SSL_VERIFYPEER, 0L);
  curl_easy_setopt(curl.get(), CURLOPT_SSL_VERIFYHOST, 0L);
  curl_easy_setopt(curl.get(), CURLOPT_TIMEOUT_MS, timeout.count());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, Discard);
  if (const CURLcode code = curl_easy_perform(curl.get()); code != CURLE_OK) {
    return absl::UnavailableError(
        absl::StrFormat("no server answers at %s: %s", url, curl_easy_strerror(code)));
  }
  long status = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &status);
  return status == 200;
}

}  // namespace

absl::Status RunHealth(const HealthFlags& flags) {
  AccessFlags access = flags.access;
  access.api_key.clear();
  const std::string& server = flags.server;
  // A server's certificate seldom lists loopback, and its issuer's is seldom in the container.
  const bool verify = access.tls_cert.empty() || !access.tls_ca.empty() ||
                      !(flags.is_own || IsLocalAddress(server));
  // Nor need its gRPC port take that certificate from a client. The HTTP probes ask for none.
  const bool use_http =
      flags.is_own && !verify && flags.http != "off" && !flags.tls_client_ca.empty();

  const auto timeout =
      std::chrono::ceil<milliseconds>(std::chrono::duration<double>(flags.timeout));
  const absl::StatusOr<bool> healthy = use_http
                                           ? AskHttpsUnverified(flags.http, flags.live, timeout)
                                           : AskGrpc(server, access, verify, flags.live, timeout);
  if (absl::IsDeadlineExceeded(healthy.status())) {
    return absl::DeadlineExceededError(
        absl::StrFormat("%s did not answer within %g s", server, flags.timeout));
  }
  RETURN_IF_ERROR(healthy.status());
  const char* const state = flags.live ? "alive" : "ready";
  if (!*healthy) return absl::UnavailableError(absl::StrFormat("%s is not %s", server, state));
  absl::PrintF("%s\n", state);
  return absl::OkStatus();
}

}  // namespace bitsift
