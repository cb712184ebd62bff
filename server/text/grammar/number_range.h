// Numbers between two bounds, in decimal with no exponent.
#pragma once

#include <limits>

#include "server/text/grammar/grammar.h"

namespace bitsift::text::grammar {

// Both bounds are included. A long double holds any double, and any 64-bit integer, exactly.
struct NumberRange {
  long double least = -std::numeric_limits<long double>::infinity();
  long double most = std::numeric_limits<long double>::infinity();

  bool operator==(const NumberRange&) const = default;
};

enum class Fractions { kRefused, kAllowed };

NodeId MatchNumberIn(Builder& builder, NumberRange range, Fractions fractions, NodeId next);

}  // namespace bitsift::text::grammar
