// Tokenizers' regular expressions are written for Oniguruma, and run here by PCRE2.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift::text {

// The expression in PCRE2's syntax. A construct that PCRE2 would accept with another meaning, and
// that has no translation here, is UNIMPLEMENTED.
absl::StatusOr<std::string> ToPcre2Syntax(std::string_view expression);

}  // namespace bitsift::text
