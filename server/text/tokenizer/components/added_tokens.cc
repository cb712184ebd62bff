#include "server/text/tokenizer/components/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>

#include "base/check.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/tokenizer/components/unicode_versions.h"

namespace bitsift::text {
namespace {

// Circled and squared Latin letters are symbols by category, but alphabetic.
bool IsEnclosedLetter(char32_t code) {
  return (code >= 0x24B6 && code <= 0x24E9) || (code >= 0x1F130 && code <= 0x1F149) ||
         (code >= 0x1F150 && code <= 0x1F169) || (code >= 0x1F170 && code <= 0x1F189);
}

// Letters, marks, decimal digits, letter numbers, connectors and the two joiners, as in `\w`.
bool IsWordCharacter(char32_t code) {
  const utf8proc_category_t category =
      utf8proc_category(static_cast<utf8proc_int32_t>(StandInFor(code)));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || code == 0x200C || code == 0x200D ||
         IsEnclosedLetter(code);
}

bool TouchesWord(std::string_view text, ByteRange range) {
  return (range.begin > 0 && IsWordCharacter(CharacterBefore(text, range.begin).code)) ||
         (range.end < text.size() && IsWordCharacter(CharacterAt(text, range.end).code));
}

// Extends `match` over the white space that lstrip and rstrip swallow, but not back past `floor`.
ByteRange Widen(const AddedToken& token, std::string_view text, ByteRange match, size_t floor) {
  while (token.lstrip && match.begin > floor) {
    const CodePoint before = CharacterBefore(text, match.begin);
    if (!IsWhiteSpace(before.code)) break;
    match.begin -= before.length;
  }
  match.end = std::max(match.end, floor);
  while (token.rstrip && match.end < text.size()) {
    const CodePoint after = CharacterAt(text, match.end);
    if (!IsWhiteSpace(after.code)) break;
    match.end += after.length;
  }
  return match;
}

}  // namespace

void AddedTokenMatcher::Add(const AddedToken& token) {
  if (token.content.empty()) return;
  starts_token_[static_cast<uint8_t>(token.content[0])] = true;
  int32_t node = 0;
  for (const char byte : token.content) {
    const auto fresh = static_cast<int32_t>(children_.size() + 1);
    node = children_.try_emplace({node, byte}, fresh).first->second;
  }
  tokens_[node] = token;
}

const AddedToken* AddedTokenMatcher::LongestAt(const MarkedText& text, size_t begin,
                                               std::span<const int32_t> tags) const {
  if (!starts_token_[static_cast<uint8_t>(text.view()[begin])]) return nullptr;
  const AddedToken* longest = nullptr;
  int32_t node = 0;
  for (size_t end = begin + 1; end <= text.size(); ++end) {
    const auto child = children_.find(std::pair(node, text.view()[end - 1]));
    if (child == children_.end()) break;
    node = child->second;
    const auto found = tokens_.find(node);
    if (found == tokens_.end()) continue;
    const AddedToken& token = found->second;
    const bool is_control = token.special || std::ranges::binary_search(tags, token.id);
    if (!is_control || !text.AnyMarked({begin, end})) longest = &token;
  }
  return longest;
}

absl::Status AddedTokenMatcher::Split(const MarkedText& text, std::span<const int32_t> tags,
                                      std::vector<int32_t>& ids, TextVisitor visit) const {
  DCHECK(std::ranges::is_sorted(tags));
  size_t done = 0;
  for (size_t offset = 0; offset < text.size();) {
    const AddedToken* token = LongestAt(text, offset, tags);
    if (token == nullptr) {
      ++offset;
      continue;
    }
    const ByteRange match{offset, offset + token->content.size()};
    offset = match.end;
    if (token->single_word && TouchesWord(text.view(), match)) continue;
    const ByteRange swallowed = Widen(*token, text.view(), match, done);
    if (done < swallowed.begin) RETURN_IF_ERROR(visit({done, swallowed.begin}));
    ids.push_back(token->id);
    done = token->rstrip ? swallowed.end : match.end;
  }
  return done < text.size() ? visit({done, text.size()}) : absl::OkStatus();
}

}  // namespace bitsift::text
