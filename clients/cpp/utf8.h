#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace bitsift {

// Protobuf sends any bytes as a string, but the other side refuses the whole message, and cannot
// say why. `what` names the text in the error.
absl::Status CheckUtf8(std::string_view what, std::string_view text);

}  // namespace bitsift
