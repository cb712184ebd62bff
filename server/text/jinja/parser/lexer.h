#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitsift::text::jinja {

struct Token {
  enum class Kind { kText, kName, kString, kNumber, kSymbol, kEnd };

  Kind kind = Kind::kEnd;
  std::string text;  // A string's escapes are resolved. "{{", "}}", "{%" and "%}" are symbols.
  int line = 0;
};

// Cuts valid UTF-8 into tokens, the last of which is kEnd. White space around tags is removed as
// with trim_blocks and lstrip_blocks, which transformers sets. Keeps `line` at the current
// position, for errors.
std::vector<Token> Lex(std::string_view source, int& line);

}  // namespace bitsift::text::jinja
