#pragma once

#include <span>
#include <string>
#include <string_view>

#include "server/text/jinja/parser/lexer.h"
#include "server/text/jinja/values/error.h"

namespace bitsift::text::jinja {

// The parsers' place among the tokens. It never moves past kEnd, and keeps `line` up to date.
class TokenReader {
 public:
  TokenReader(std::span<const Token> tokens, int& line) : rest_(tokens), line_(line) {}

  const Token& Peek(size_t ahead = 0) const { return rest_[std::min(ahead, rest_.size() - 1)]; }

  const Token& Take() {
    const Token& token = Peek();
    line_ = token.line;
    if (rest_.size() > 1) rest_ = rest_.subspan(1);
    return token;
  }

  // Whether a token is this name or symbol.
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
           token.text == word;
  }

  bool Accept(std::string_view word) {
    if (!At(word)) return false;
    Take();
    return true;
  }

  void Expect(std::string_view word) {
    if (!Accept(word)) FailExpecting(absl::StrFormat("'%s'", word));
  }

  std::string TakeName() {
    if (Peek().kind != Token::Kind::kName) FailExpecting("a name");
    return Take().text;
  }

  [[noreturn]] void FailExpecting(std::string_view expected) {
    const Token& token = Take();
    if (token.kind == Token::Kind::kEnd) Fail("expected %s, got the end of the template", expected);
    Fail("expected %s, got '%.60s'", expected, token.text);
  }

 private:
  std::span<const Token> rest_;
  int& line_;
};

}  // namespace bitsift::text::jinja
