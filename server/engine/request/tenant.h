#pragma once

#include <array>
#include <cstdint>

namespace bitsift::engine {

// Whose caches a request uses. Tenants share no cached prefix or grammar, so none can tell from
// `cached_tokens`, or from the time that a reply takes, what another has asked. It is a SHA-256
// digest, so that no client can find a salt that leads to another's.
using Tenant = std::array<uint8_t, 32>;

}  // namespace bitsift::engine
