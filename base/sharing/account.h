#pragma once

#include <cstdint>

namespace bitsift {

// Whose fair share of the server a piece of work counts against. Only equality has a meaning.
using Account = uint64_t;

}  // namespace bitsift
