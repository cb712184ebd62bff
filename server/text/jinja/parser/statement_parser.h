#pragma once

#include "server/text/jinja/parser/syntax.h"
#include "server/text/jinja/parser/token_reader.h"

namespace bitsift::jinja {

// Reads all the tokens.
Block ParseStatements(TokenReader& tokens);

}  // namespace bitsift::jinja
