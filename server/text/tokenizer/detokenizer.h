#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/text/tokenizer.h"

namespace bitsift {

// Decodes a token at a time. Whole and streamed text both come from here, so they cannot differ.
class Detokenizer {
 public:
  // The text continues that of `prompt`, which is not itself decoded.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
              std::span<const int32_t> prompt = {});

  // Gives these special tokens their text, and from here on drops no space as a text's first.
  void ShowExactly(std::span<const int32_t> special_tokens);

  // What the token would add next, which may be part of a character.
  std::string BytesOf(int32_t id) const { return Bytes(Spelling(id)); }

  // Appends the characters that this token completes. An unknown id has none.
  void Push(int32_t id, std::string& text);

  // Appends U+FFFD for a character that was left unfinished.
  void Flush(std::string& text);

 private:
  std::string_view Spelling(int32_t id) const;
  std::string Bytes(std::string_view spelling) const;
  void Drain(bool at_end, std::string& text);

  std::shared_ptr<const Tokenizer::Parts> parts_;
  bool skip_special_tokens_;
  std::vector<int32_t> shown_;
  bool at_first_token_;
  int64_t spaces_to_drop_;
  std::string pending_;  // Between calls, the start of one character.
};

}  // namespace bitsift
