#pragma once

#include <cstddef>

namespace bitsift {

// The largest request that the server reads, and the largest text that it sends.
inline constexpr size_t kMaxMessageBytes = size_t{64} << 20;

}  // namespace bitsift
