#include "clients/cpp/connect.h"

#include <grpc/support/log.h>

#include <chrono>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "base/utf8.h"

namespace bitsift {
namespace {

// A call's status says only that a handshake failed. Why it did is in gRPC's log.
struct GrpcLog {
  static constexpr size_t kMaxBytes = 4096;

  absl::Mutex mutex;
  std::string text ABSL_GUARDED_BY(mutex);
};

GrpcLog& TheGrpcLog() {
  static GrpcLog& log = *new GrpcLog;  // gRPC's threads outlive main
  return log;
}

void KeepLogLine(gpr_log_func_args* line) {
  GrpcLog& log = TheGrpcLog();
  const absl::MutexLock lock(&log.mutex);
  if (log.text.size() < GrpcLog::kMaxBytes) absl::StrAppend(&log.text, line->message, "\n");
}

std::string KeptLog() {
  GrpcLog& log = TheGrpcLog();
  const absl::MutexLock lock(&log.mutex);
  return log.text;
}

// An empty path gives an empty text.
absl::StatusOr<std::string> ReadPem(const char* flag, const std::string& path, const char* label) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> pem = ReadTextFile(path);
  RETURN_IF_ERROR(WithContext(pem.status(), flag));
  if (!absl::StrContains(*pem, absl::StrCat(label, "-----"))) {
    return Invalid("%s: expected PEM text, in ASCII, with a %s, but %s has none", flag, label,
                   path);
  }
  return pem;
}

// What to say of a connection that failed with `evidence`, after the server's address.
std::string Diagnose(const std::string& evidence, const AccessFlags& access) {
  const auto has = [&evidence](const char* text) { return absl::StrContains(evidence, text); };
  if (!access.UsesTls()) {
    return "closed the connection; if that is its gRPC port and uses TLS, give --tls or --tls-ca "
           "FILE";
  }
  if (has("wrong version number")) return "does not use TLS; leave out the --tls flags";
  if (has("is not in peer certificate")) {
    return "has a certificate for another name; give --server a name that the certificate lists";
  }
  if (has("certificate verify failed")) {
    return absl::StrFormat(
        "has a certificate that has expired, or that %s; give its issuer's with --tls-ca FILE",
        access.tls_ca.empty() ? "no authority of this system signed"
                              : access.tls_ca + " did not sign");
  }
  if (has("handshake failed") || has("Handshake read failed")) {
    return "broke off the TLS handshake; it may not use TLS, or may want another client "
           "certificate";
  }
  return access.tls_cert.empty()
             ? "closed the connection; if it wants a client certificate, give --tls-cert and "
               "--tls-key"
             : "closed the connection; it may not trust the client certificate " + access.tls_cert;
}

absl::Status NoServer(const std::string& server) {
  return absl::UnavailableError(absl::StrFormat(
      "no server answers at %s; start one with `bitsift serve MODEL`, or give --server HOST:PORT",
      server));
}

}  // namespace

absl::StatusOr<ClientOptions> ReadAccess(const AccessFlags& access) {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function(KeepLogLine);
  // A key that comes from a file often keeps its line end.
  ClientOptions options{.api_key = std::string(absl::StripAsciiWhitespace(access.api_key))};
  if (absl::StrContains(options.api_key, ',')) {
    return Invalid("--api-key (BITSIFT_API_KEY): a client takes one key, but got a list");
  }
  if (!access.UsesTls()) return options;
  if (access.tls_cert.empty() != access.tls_key.empty()) {
    return Invalid("expected both --tls-cert and --tls-key, got only one");
  }
  TlsOptions& tls = options.tls.emplace();
  ASSIGN_OR_RETURN(tls.ca, ReadPem("--tls-ca", access.tls_ca, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.certificate, ReadPem("--tls-cert", access.tls_cert, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.key, ReadPem("--tls-key", access.tls_key, "PRIVATE KEY"));
  return options;
}

absl::StatusOr<Client> Connect(const std::string& server, const AccessFlags& access) {
  ASSIGN_OR_RETURN(const ClientOptions options, ReadAccess(access));
  ClientOptions once = options;
  once.retries = 0;  // Somebody is waiting, and can try again.
  return Client::Create(server, once);
}

absl::Status Explain(const absl::Status& status, const std::string& server,
                     const AccessFlags& access) {
  if (status.ok()) return status;
  const std::string message = Printable(std::string(status.message()));
  if (absl::IsUnauthenticated(status)) {
    return absl::UnauthenticatedError(absl::StrFormat(
        "%s %s (%s)", server,
        access.api_key.empty() ? "needs a key; give --api-key KEY or set BITSIFT_API_KEY"
                               : "does not take the key of --api-key",
        message));
  }
  const std::string evidence = absl::StrCat(message, "\n", KeptLog());
  const auto has = [&evidence](const char* text) { return absl::StrContains(evidence, text); };
  if (has("Invalid private key") || has("Invalid cert chain")) {
    return Invalid("expected %s to be a certificate and %s its key, with no passphrase",
                   access.tls_cert, access.tls_key);
  }
  if (has("Could not load any root certificate") || has("Could not get default pem root certs")) {
    return Invalid("found no certificate to trust in %s; give a PEM file with --tls-ca",
                   access.tls_ca.empty() ? "this system" : access.tls_ca);
  }
  if (!absl::IsUnavailable(status)) return {status.code(), message};
  if (has("Connection refused") || has("No route") || has("unreachable") || has("DNS resolution")) {
    return NoServer(server);
  }
  if (has("HTTP/1") || has("http1")) {
    return absl::UnavailableError(server + " speaks HTTP/1; give --server the gRPC port");
  }
  if (has("failed to connect") || has("Socket closed") || has("Connection reset") ||
      has("Broken pipe") || has("Endpoint read failed")) {
    return absl::UnavailableError(absl::StrCat(server, " ", Diagnose(evidence, access)));
  }
  return {status.code(), message};
}

absl::StatusOr<v1::ListModelsResponse> ListModels(const Client& client, const std::string& server,
                                                  const AccessFlags& access) {
  absl::StatusOr<v1::ListModelsResponse> list =
      client.ListModels({.timeout = std::chrono::seconds(10)});
  if (absl::IsDeadlineExceeded(list.status())) return NoServer(server);
  if (absl::IsUnimplemented(list.status())) {
    return absl::UnimplementedError(server + " is not a bitsift server");
  }
  RETURN_IF_ERROR(Explain(list.status(), server, access));
  return list;
}

}  // namespace bitsift
