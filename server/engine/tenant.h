#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace bitsift {

// Whose caches a request uses. Tenants share no cached prefix or grammar, so none can tell from
// `cached_tokens`, or from the time that a reply takes, what another has asked. It is a SHA-256
// digest, so that no client can find a salt that leads to another's.
using Tenant = std::array<uint8_t, 32>;

inline Tenant TenantOfKey(int32_t key) {
  return std::bit_cast<Tenant>(std::array<int32_t, 8>{key});
}

}  // namespace bitsift
