// Finds the offsets of a text's tokens in the text. The tokens need not decode to the text: a
// tokenizer normalizes characters, adds spaces and control tokens, and drops white space and
// characters that it has no token for.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace bitsift::text {

struct DecodedToken {
  std::string_view bytes;  // The bytes of all the tokens together are valid UTF-8.
  bool unknown = false;    // The unk token, which may stand for any characters.
};

// One part of `text`, which is valid UTF-8, for each token. The parts add up to the text, whatever
// the tokens are, unless there are no tokens. Time is linear.
std::vector<std::string_view> FindTokensInText(std::string_view text,
                                               std::span<const DecodedToken> tokens);

}  // namespace bitsift::text
