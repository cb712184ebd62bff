#pragma once

#include "server/text/common/marked_text.h"
#include "server/text/jinja/parser/syntax.h"
#include "server/text/jinja/value.h"

namespace bitsift::jinja {

// Runs a template. `line` follows the work, and so says where an error is.
MarkedText RenderBlock(const Block& block, Variables variables, int& line);

}  // namespace bitsift::jinja
