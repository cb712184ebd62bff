// Recursive-descent parsers for statements and expressions.
#pragma once

#include "server/text/jinja/parser/syntax.h"
#include "server/text/jinja/parser/token_reader.h"

namespace bitsift::text::jinja {

// Parses a whole template.
Block ParseStatements(TokenReader& tokens);

Expression ParseExpression(TokenReader& tokens);

// As ParseExpression, but stops before an `if`, which in the head of a loop starts the loop's
// filter.
Expression ParseUnconditional(TokenReader& tokens);

// As ParseExpression, but also takes "a, b", as a list.
Expression ParseTuple(TokenReader& tokens);

}  // namespace bitsift::text::jinja
