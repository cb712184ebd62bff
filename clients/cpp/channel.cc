#include "clients/cpp/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "clients/cpp/client.h"

namespace bitsift {
namespace {

// Only gRPC's experimental credentials can do without verification.
std::shared_ptr<grpc::ChannelCredentials> UnverifiedCredentials(const TlsOptions& tls) {
  namespace experimental = grpc::experimental;
  experimental::TlsChannelCredentialsOptions options;
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  options.set_certificate_verifier(std::make_shared<experimental::NoOpCertificateVerifier>());
  if (!tls.certificate.empty()) {
    // Without some root gRPC wants the system's, which a small image may lack.
    options.set_certificate_provider(std::make_shared<experimental::StaticDataCertificateProvider>(
        tls.certificate,
        std::vector<experimental::IdentityKeyCertPair>{{tls.key, tls.certificate}}));
    options.watch_root_certs();
    options.watch_identity_key_cert_pairs();
  }
  return experimental::TlsCredentials(options);
}

std::shared_ptr<grpc::ChannelCredentials> Credentials(const std::optional<TlsOptions>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  if (!tls->verify_server) return UnverifiedCredentials(*tls);
  return grpc::SslCredentials(
      {.pem_root_certs = tls->ca, .pem_private_key = tls->key, .pem_cert_chain = tls->certificate});
}

}  // namespace

absl::Status CheckOptions(const ClientOptions& options) {
  const auto bad = std::ranges::find_if_not(options.api_key, absl::ascii_isgraph);
  if (bad != options.api_key.end()) {
    return Invalid("the API key must be printable ASCII with no space, but byte %d is 0x%02X",
                   bad - options.api_key.begin() + 1, static_cast<unsigned char>(*bad));
  }
  if (options.tls && options.tls->certificate.empty() != options.tls->key.empty()) {
    return Invalid("expected both a client certificate and its key, got only one");
  }
  return absl::OkStatus();
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const ClientOptions& options,
                                           grpc::ChannelArguments arguments) {
  // The tokens of a large text are far more than the 4 MiB that gRPC takes by default.
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC would wait a second before it connects again, and a retry until then would fail unheard.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  // gRPC sends even these through $http_proxy, where they would name the proxy's own machine.
  if (IsLocalAddress(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, Credentials(options.tls), arguments);
}

void AddKey(const std::string& api_key, grpc::ClientContext& context) {
  if (!api_key.empty()) context.AddMetadata("authorization", "Bearer " + api_key);
}

}  // namespace bitsift
