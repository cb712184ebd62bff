// Invariants of the program's own. Input is checked with a Status, and never with these.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace bitsift {

[[noreturn, gnu::cold]] inline void FailCheck(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
  std::abort();
}

#ifdef BITSIFT_DCHECKS
inline constexpr bool kDchecks = true;
#else
inline constexpr bool kDchecks = false;
#endif

}  // namespace bitsift

// For the few invariants whose failure would corrupt memory: every build checks them.
#define CHECK(condition) \
  ((condition) ? void() : ::bitsift::FailCheck(__FILE__, __LINE__, #condition))

// Checked in builds that have the tests. Other builds compile the condition and skip it.
#define DCHECK(condition) CHECK(!::bitsift::kDchecks || (condition))
