#include "server/text/tokenizer/alignment.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "base/utf8.h"

namespace bitsift::text {
namespace {

// A text in a form that no normalizer changes: NFKD, with SentencePiece's metaspace (U+2581) as a
// space, and one code for all accents, since normalizing reorders them. It is read from its end.
class FoldedText {
 public:
  explicit FoldedText(std::string_view text) : position_(text.size()) {
    constexpr auto kNfkd = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT);
    constexpr utf8proc_int32_t kAnyAccent = 0x300;
    constexpr utf8proc_int32_t kMetaspace = 0x2581;
    std::array<utf8proc_int32_t, 18> parts{};  // U+FDFA has the most.
    for (uint32_t offset = 0; offset < text.size(); offset += CharacterLength(text[offset])) {
      const size_t count =
          utf8proc_decompose_char(static_cast<utf8proc_int32_t>(CharacterAt(text, offset).code),
                                  parts.data(), parts.size(), kNfkd, nullptr);
      for (utf8proc_int32_t code : std::span(parts).first(count)) {
        if (code == kMetaspace) code = ' ';
        if (utf8proc_get_property(code)->combining_class != 0) code = kAnyAccent;
        unread_.push_back({code, offset});
        codes_.insert(code);
      }
    }
  }

  bool Has(int32_t code) const { return codes_.contains(code); }

  // Where the character starts that was read last.
  size_t position() const { return position_; }

  // Whether an unread code is from a character at or after `offset`.
  bool Reaches(size_t offset) const { return !unread_.empty() && unread_.back().offset >= offset; }

  // The next code, or -1.
  int32_t Peek() const { return unread_.empty() ? -1 : unread_.back().code; }

  int32_t Read() {
    const Part part = unread_.back();
    unread_.pop_back();
    position_ = part.offset;
    return part.code;
  }

  void ReadBackTo(size_t offset) {
    while (Reaches(offset)) Read();
  }

 private:
  struct Part {
    int32_t code;
    uint32_t offset;
  };

  std::vector<Part> unread_;
  absl::flat_hash_set<int32_t> codes_;
  size_t position_;
};

// Matches the decoded text against the original from the end, so that of two spaces the first
// counts as the one that the tokenizer added.
class Aligner {
 public:
  Aligner(std::string_view text, std::string_view decoded)
      : text_(text), decoded_(decoded), folded_text_(text), folded_decoded_(decoded) {}

  // The offset in the original text of the token that starts at `offset` in the decoded text.
  size_t FindStart(size_t offset) {
    size_t lead = offset;
    while (lead < decoded_.size() && (decoded_[lead] & 0xC0) == 0x80) --lead;
    while (folded_decoded_.Reaches(lead)) Match(folded_decoded_.Read());
    const size_t start = folded_text_.position();
    if (lead == offset) return start;
    // Tokens can share a character only if the text has it in the same form.
    const std::string_view character = decoded_.substr(lead, CharacterLength(decoded_[lead]));
    return text_.substr(start).starts_with(character) ? start + offset - lead : start;
  }

  size_t FindStartOfUnknown(size_t offset, std::string_view spelling) {
    folded_decoded_.ReadBackTo(offset);
    const std::string_view unread = text_.substr(0, folded_text_.position());
    if (unread.ends_with(spelling)) {
      folded_text_.ReadBackTo(unread.size() - spelling.size());
    } else {
      // The run of unknown characters ends where the tokens before it go on.
      while (folded_text_.Reaches(0)) {
        folded_text_.Read();
        if (folded_decoded_.Has(folded_text_.Peek())) break;
      }
    }
    return folded_text_.position();
  }

 private:
  // Consumes `code` from the original text. A space may have been added by the tokenizer. Any other
  // code is in the text, perhaps before characters that the tokenizer dropped.
  void Match(int32_t code) {
    if (code != ' ' && folded_text_.Has(code)) {
      while (folded_text_.Reaches(0) && folded_text_.Peek() != code) folded_text_.Read();
    }
    if (folded_text_.Peek() == code) folded_text_.Read();
  }

  std::string_view text_;
  std::string_view decoded_;
  FoldedText folded_text_;
  FoldedText folded_decoded_;
};

}  // namespace

std::vector<std::string_view> FindTokensInText(std::string_view text,
                                               std::span<const DecodedToken> tokens) {
  std::string decoded;
  for (const DecodedToken& token : tokens) decoded += token.bytes;
  Aligner aligner(text, decoded);
  std::vector<std::string_view> parts(tokens.size());
  size_t offset = decoded.size();
  size_t end = text.size();
  for (size_t i = tokens.size(); i-- > 0;) {
    const auto [bytes, unknown] = tokens[i];
    offset -= bytes.size();
    size_t start = unknown ? aligner.FindStartOfUnknown(offset, bytes) : aligner.FindStart(offset);
    start = i == 0 ? 0 : std::min(start, end);
    parts[i] = text.substr(start, end - start);
    end = start;
  }
  return parts;
}

}  // namespace bitsift::text
