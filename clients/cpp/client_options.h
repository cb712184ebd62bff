#pragma once

#include <optional>
#include <string>

namespace bitsift {

// The three strings are PEM text, not paths.
struct TlsOptions {
  std::string ca;           // what must have signed the server's certificate; empty: the system's
  std::string certificate;  // the client's own and its key: both, or neither
  std::string key;
  bool verify_server = true;  // false takes any certificate, so that anyone may pose as the server
};

struct ClientOptions {
  std::optional<TlsOptions> tls;
  std::string api_key;  // sent with every call as a bearer key, unless it is empty
  // How many more times to try a call that fails with UNAVAILABLE or RESOURCE_EXHAUSTED, after a
  // growing pause and within its timeout. A reply that has begun is never tried again, and neither
  // is a probe or a change of models.
  int retries = 2;
};

}  // namespace bitsift
