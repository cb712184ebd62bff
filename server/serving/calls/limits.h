#pragma once

#include <cstddef>

namespace bitsift::serving {

// The largest request that the server reads, and the largest text that it sends.
inline constexpr size_t kMaxMessageBytes = size_t{64} << 20;

// Log-probabilities that one call may hold unsent. A reply that is not streamed is held whole, and
// each takes much room as JSON.
inline constexpr size_t kMaxHeldLogprobs = size_t{1} << 19;

// All the headers of a request, on either port.
inline constexpr size_t kMaxHeaderBytes = size_t{16} << 10;

// What all connections together may have half received, or be waiting to send.
inline constexpr size_t kMaxReceivingBytes = 16 * kMaxMessageBytes;
inline constexpr size_t kMaxUnsentBytes = 8 * kMaxMessageBytes;

}  // namespace bitsift::serving
