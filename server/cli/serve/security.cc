#include "server/cli/serve/security.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/files.h"
#include "base/status.h"
#include "server/api/transport/listener.h"
#include "server/cli/serve/serve_report.h"

namespace bitsift::cli {
namespace {

// `flag` is that of the keys themselves.
absl::StatusOr<std::vector<serving::ListedKey>> ReadKeys(const KeyFlags& flags,
                                                         const std::string& flag) {
  std::vector<serving::ListedKey> keys;
  const auto add = [&keys](const absl::StatusOr<std::vector<serving::ListedKey>>& more) {
    if (more.ok()) keys.insert(keys.end(), more->begin(), more->end());
    return more.status();
  };
  if (flags.keys) {
    // The key after the space would be taken for a model, and named in the log.
    if (flags.keys->ends_with(',')) return Invalid("%s: expected no space after a comma", flag);
    RETURN_IF_ERROR(WithContext(add(serving::ParseKeys(*flags.keys)), flag));
  }
  if (flags.file) {
    const absl::StatusOr<std::string> text = ReadFile(*flags.file);
    RETURN_IF_ERROR(WithContext(text.ok() ? add(serving::ParseKeysFile(*text)) : text.status(),
                                flag + "s-file"));
  }
  return keys;
}

// Someone who sets BITSIFT_TOKEN believes that the server is guarded.
absl::Status CheckNoKeyWasMeant(const std::vector<std::string>& unknown_variables) {
  const auto meant = std::ranges::find_if(unknown_variables, serving::NamesASecret);
  if (meant == unknown_variables.end()) return absl::OkStatus();
  return Invalid(
      "%s stands for no flag, and the server has no key: if it holds one, rename it "
      "BITSIFT_API_KEY, and otherwise unset it",
      *meant);
}

serving::BrowserGuard MakeBrowserGuard(const ServeFlags& flags, const Security& security) {
  const bool keyless = !security.keys.guard(serving::Right::kUse);
  const std::optional<api::ListenAddress>& http = flags.http.address;
  // A rebound name fails TLS, and beyond loopback the server cannot know its own names.
  const bool is_local = http && api::IsLoopback(*http) && !security.tls;
  serving::BrowserGuard guard = {
      .checks_origin = keyless || !flags.security.origins.empty(),
      .checks_host = (keyless && is_local) || !flags.security.hosts.empty(),
      .origins = flags.security.origins,
      .hosts = flags.security.hosts};
  if (http) guard.hosts.insert(absl::AsciiStrToLower(http->host));
  return guard;
}

}  // namespace

absl::StatusOr<Security> ReadSecurity(const ServeFlags& flags) {
  const SecurityFlags& given = flags.security;
  ASSIGN_OR_RETURN(const auto user_keys, ReadKeys(given.user, "--api-key"));
  ASSIGN_OR_RETURN(const auto admin_keys, ReadKeys(given.admin, "--admin-key"));
  std::vector<serving::ListedKey> all_keys = user_keys;
  all_keys.insert(all_keys.end(), admin_keys.begin(), admin_keys.end());
  RETURN_IF_ERROR(serving::CheckKeysAgree(all_keys));
  if (user_keys.empty()) RETURN_IF_ERROR(CheckNoKeyWasMeant(flags.unknown_variables));
  const bool has_strangers = !user_keys.empty() || !api::IsLoopback(flags.grpc);
  if (!flags.admin_folder.empty() && admin_keys.empty() && has_strangers) {
    return Invalid(
        "--admin-dir needs --admin-key or --admin-keys-file, on a server that has other keys or "
        "listens beyond loopback");
  }
  Security security = {.keys = serving::Keys(user_keys, admin_keys)};
  if (!(given.tls_certificate + given.tls_key + given.tls_client_authorities).empty()) {
    if (given.tls_certificate.empty() || given.tls_key.empty()) {
      return Invalid("TLS needs both --tls-cert and --tls-key");
    }
    ASSIGN_OR_RETURN(security.tls, api::Tls::Read(given.tls_certificate, given.tls_key,
                                                  given.tls_client_authorities));
  }
  security.browsers = MakeBrowserGuard(flags, security);
  return security;
}

void WarnIfOpen(Log& log, const Security& security, const char* flag,
                const api::ListenAddress& address) {
  if (api::IsLoopback(address)) return;
  const std::string port = absl::StrFormat("%s %s", flag, address.ToString());
  const bool needs_certificates = security.tls && !security.tls->client_authorities.empty();
  if (!security.keys.guard(serving::Right::kUse) && !needs_certificates) {
    LogWarning(log, port + " has no key, so anyone who can reach it can use it (see --api-key)");
  }
  if (!security.tls && (security.keys.guard(serving::Right::kUse) ||
                        security.keys.guard(serving::Right::kAdminister))) {
    LogWarning(log, port + " has no TLS, so keys cross the network in the clear (see --tls-cert)");
  }
}

}  // namespace bitsift::cli
