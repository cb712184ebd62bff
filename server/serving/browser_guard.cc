#include "server/serving/browser_guard.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"
#include "base/status.h"

namespace bitsift::serving {
namespace {

constexpr std::string_view kAll = "*";
constexpr std::string_view kAnyPort = ":*";
constexpr std::string_view kAfterScheme = "://";

bool HasOnly(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [punctuation](char c) {
    return absl::ascii_isalnum(c) || punctuation.find(c) != std::string_view::npos;
  });
}

bool IsIpAddress(const std::string& host) {
  in6_addr address = {};
  if (host.starts_with('[') && host.ends_with(']')) {
    return HasOnly(host, "[]:.") &&
           inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &address) == 1;
  }
  return HasOnly(host, ".") && inet_pton(AF_INET, host.c_str(), &address) == 1;
}

// The host of "HOST" or "HOST:PORT", in lower case. Empty if the text is neither.
std::string HostOf(std::string_view authority) {
  const size_t before_port = authority.find_last_not_of("0123456789");
  if (before_port < authority.size() - 1 && authority[before_port] == ':') {
    authority = authority.substr(0, before_port);
  }
  std::string host = absl::AsciiStrToLower(std::string(authority));
  if (IsIpAddress(host)) return host;
  // A final dot names the same host.
  const std::string name = host.substr(0, host.find_last_not_of('.') + 1);
  return HasOnly(name, "-_.") ? name : "";
}

absl::StatusOr<std::string> ParseHost(const std::string& text) {
  if (std::string host = HostOf(text); !host.empty()) return host;
  return Invalid("expected a host's name, such as llm.example.com, or *, got \"%s\"", text);
}

// Desktop applications have origins such as "app://." and "file://".
bool IsAuthorityOfOrigin(const std::string& scheme, std::string_view authority) {
  if (authority == kAll) return true;
  if (authority.ends_with(kAnyPort)) authority.remove_suffix(kAnyPort.size());
  const bool is_web = scheme == "http" || scheme == "https";
  return !HostOf(authority).empty() || (!is_web && (authority.empty() || authority == "."));
}

absl::StatusOr<std::string> ParseOrigin(const std::string& text) {
  std::string origin = absl::AsciiStrToLower(text);
  if (origin == "null") return origin;  // that of a page from a file
  if (origin.ends_with('/') && !origin.ends_with(kAfterScheme)) origin.pop_back();
  const size_t scheme_end = origin.find(kAfterScheme);
  const std::string scheme = origin.substr(0, scheme_end);
  if (scheme_end == std::string::npos || !HasOnly(scheme, "+-.") ||
      !IsAuthorityOfOrigin(scheme, origin.substr(scheme_end + kAfterScheme.size()))) {
    return Invalid(
        "expected an origin with no path, such as http://localhost:3000, or *, got \"%s\"", text);
  }
  // Browsers leave out a scheme's usual port.
  if ((scheme == "http" && origin.ends_with(":80")) ||
      (scheme == "https" && origin.ends_with(":443"))) {
    origin.erase(origin.rfind(':'));
  }
  return origin;
}

absl::StatusOr<NameSet> ParseNames(std::string_view list,
                                   absl::StatusOr<std::string> (*parse)(const std::string&)) {
  NameSet names;
  for (const absl::string_view item : absl::StrSplit(std::string(list), ',')) {
    std::string name(absl::StripAsciiWhitespace(item));
    if (name != kAll) {
      ASSIGN_OR_RETURN(name, parse(name));
    }
    names.insert(std::move(name));
  }
  return names;
}

bool IsTrusted(const std::string& host, const NameSet& hosts) {
  // A container's names for its host are in a domain that no one can register.
  return host == "localhost" || host.ends_with(".localhost") || IsIpAddress(host) ||
         host == "host.docker.internal" || host == "host.containers.internal" ||
         hosts.contains(host);
}

}  // namespace

absl::StatusOr<NameSet> ParseOrigins(std::string_view list) {
  return ParseNames(list, ParseOrigin);
}

absl::StatusOr<NameSet> ParseHosts(std::string_view list) { return ParseNames(list, ParseHost); }

absl::Status BrowserGuard::Check(std::string_view origin, std::string_view host) const {
  const bool trusts_host = IsTrusted(HostOf(host), hosts);
  if (checks_host && !host.empty() && !trusts_host && !hosts.contains(kAll)) {
    const std::string message =
        absl::StrFormat("this server does not answer to the host %.100s (see --allow-host)", host);
    return WithReason(absl::PermissionDeniedError(message), reason::kForeignHost);
  }
  // A proxy may serve a page and this API together. A page with a rebound name would look the same.
  const bool is_same_origin = trusts_host && origin.ends_with(absl::StrFormat("://%s", host));
  if (!checks_origin || origin.empty() || is_same_origin || Allows(origin)) {
    return absl::OkStatus();
  }
  const std::string message =
      absl::StrFormat("pages from %.100s may not use this server (see --allow-origin)", origin);
  return WithReason(absl::PermissionDeniedError(message), reason::kForeignOrigin);
}

bool BrowserGuard::Allows(std::string_view origin) const {
  if (origin.empty()) return false;
  if (origins.contains(origin) || origins.contains(kAll)) return true;
  const size_t scheme_end = origin.find(kAfterScheme);
  if (scheme_end == std::string_view::npos) return false;
  const std::string scheme(origin.substr(0, scheme_end + kAfterScheme.size()));
  return origins.contains(scheme + std::string(kAll)) ||
         origins.contains(scheme + HostOf(origin.substr(scheme.size())) + std::string(kAnyPort));
}

}  // namespace bitsift::serving
