// Keeps web pages away from a server that has no keys. Any page can make its browser POST to
// 127.0.0.1, and one that rebinds its own DNS name to that address can read the answers too. The
// first shows in the Origin header and the second in Host, neither of which a page can forge.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift::serving {

using NameSet = std::set<std::string, std::less<>>;

// These parse a flag's list, between commas, to the forms that browsers send. "*" stands for all,
// and in an origin for any port, or for all after the scheme.
absl::StatusOr<NameSet> ParseOrigins(std::string_view list);
absl::StatusOr<NameSet> ParseHosts(std::string_view list);

struct BrowserGuard {
  // Fails with PERMISSION_DENIED. A header that is absent is empty, and passes.
  absl::Status Check(std::string_view origin, std::string_view host) const;

  // Whether `origins` has this one, by name or by a pattern. Its pages may then read answers.
  bool Allows(std::string_view origin) const;

  bool checks_origin = false;
  bool checks_host = false;
  NameSet origins;
  NameSet hosts;  // beside localhost and IP addresses, which no one can rebind
};

}  // namespace bitsift::serving
