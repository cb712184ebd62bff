#pragma once

#include "server/text/jinja/syntax.h"
#include "server/text/jinja/value.h"
#include "server/text/marked_text.h"

namespace bitsift::jinja {

// Runs a template. `line` follows the work, and so says where an error is.
MarkedText RenderBlock(const Block& block, Variables variables, int& line);

}  // namespace bitsift::jinja
