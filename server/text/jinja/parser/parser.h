#pragma once

#include "server/text/jinja/parser/syntax.h"
#include "server/text/jinja/parser/token_reader.h"

namespace bitsift::jinja {

// Reads all the tokens.
Block ParseStatements(TokenReader& tokens);

Expression ParseExpression(TokenReader& tokens);

// Stops before an `if`, which in the head of a loop starts its filter.
Expression ParseUnconditional(TokenReader& tokens);

// Also takes "a, b", as a list.
Expression ParseTuple(TokenReader& tokens);

}  // namespace bitsift::jinja
