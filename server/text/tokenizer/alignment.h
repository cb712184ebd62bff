// Finds a text's tokens in it. They need not decode to the text: a tokenizer normalizes
// characters, adds spaces and control tokens, and drops white space and what it has no token for.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace bitsift {

struct DecodedToken {
  std::string_view bytes;  // Those of all the tokens together are valid UTF-8.
  bool unknown = false;    // It may stand for characters that have no token.
};

// One part of `text`, which is valid UTF-8, for each token. The parts add up to the text, whatever
// the tokens are, if there is any. Time is linear.
std::vector<std::string_view> FindTokensInText(std::string_view text,
                                               std::span<const DecodedToken> tokens);

}  // namespace bitsift
