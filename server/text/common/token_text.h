#pragma once

#include <string>

namespace bitsift {

// A token's share of a text. The shares of a text's tokens add up to it, byte for byte.
struct TokenText {
  // May be part of a character. Empty for a token that the text does not show, such as a skipped
  // control token or one inside a stop string.
  std::string bytes;
  // Whether a token in this place loses its leading space, as SentencePiece's first does.
  bool drops_space = false;
  // Whether `bytes` is empty because the token is part of a call of a tool.
  bool in_call = false;
};

}  // namespace bitsift
