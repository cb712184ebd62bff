#pragma once

#include <cstddef>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/jinja/values/value.h"

namespace bitsift::text::jinja {

// What Python's json.loads makes of an object: keys keep their order, and 1.0 stays a float. All
// keys and strings are marked. Each key and value takes one from `values_left`, and running out is
// RESOURCE_EXHAUSTED. Any other fault is INVALID_ARGUMENT.
absl::StatusOr<Value> ReadJsonObject(std::string_view text, size_t& values_left);

}  // namespace bitsift::text::jinja
