// The filters that compare items. As in Jinja, they ignore case unless they are told not to.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "server/text/jinja/call.h"

namespace bitsift::jinja {

// The positions of `keys`, in the order of Python's sorted().
std::vector<size_t> SortedOrder(std::span<const Value> keys, bool reverse, Budget& budget);

Value DictSort(const Call& call);

// min and max.
Value Extreme(const Call& call);

Value Unique(const Call& call);

}  // namespace bitsift::jinja
