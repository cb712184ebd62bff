#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace bitsift {

// What some editors put at the start of a UTF-8 file.
inline constexpr const char* kByteOrderMark = "\xEF\xBB\xBF";

// Refuses a user's text if it is not UTF-8, or has NUL bytes, which UTF-16 passes off as UTF-8.
// `what` names the text in the error.
absl::Status CheckUtf8(std::string_view what, std::string_view text);

// `text` with a space for each control character, so that it cannot steer a terminal.
std::string Printable(std::string text);

}  // namespace bitsift
