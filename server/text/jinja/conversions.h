// Numbers from text, and text from a pattern.
#pragma once

#include "server/text/jinja/call.h"

namespace bitsift::jinja {

// The filters `int` and `float`. What is no number gives their argument `default`.
Value ToInt(const Call& call);
Value ToFloat(const Call& call);

// str.format, with the fields {}, {0} and {name}.
Value Format(const Call& call);

}  // namespace bitsift::jinja
