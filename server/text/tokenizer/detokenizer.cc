#include "server/text/tokenizer/detokenizer.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "base/utf8.h"
#include "server/text/tokenizer/byte_tokens.h"
#include "server/text/tokenizer/parts.h"

namespace bitsift {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
                         std::span<const int32_t> prompt)
    : parts_(tokenizer.parts_),
      skip_special_tokens_(skip_special_tokens),
      at_first_token_(
          std::ranges::all_of(prompt, [&](int32_t id) { return Spelling(id).empty(); })),
      spaces_to_drop_(at_first_token_ ? parts_->pipeline.decoder.leading_spaces_dropped : 0) {}

void Detokenizer::ShowExactly(std::span<const int32_t> special_tokens) {
  shown_.assign(special_tokens.begin(), special_tokens.end());
  at_first_token_ = false;
  spaces_to_drop_ = 0;
}

void Detokenizer::Push(int32_t id, std::string& text) {
  const std::string_view spelling = Spelling(id);
  if (spelling.empty()) return;
  pending_ += Bytes(spelling);
  at_first_token_ = false;
  Drain(/*at_end=*/false, text);
}

void Detokenizer::Flush(std::string& text) { Drain(/*at_end=*/true, text); }

std::string_view Detokenizer::Spelling(int32_t id) const {
  const auto added = parts_->added_tokens.find(id);
  if (added == parts_->added_tokens.end()) return parts_->bpe.vocabulary().Spelling(id);
  if (added->second.special && skip_special_tokens_ && std::ranges::count(shown_, id) == 0)
    return {};
  return added->second.content;
}

std::string Detokenizer::Bytes(std::string_view spelling) const {
  const DecoderRules& rules = parts_->pipeline.decoder;
  std::string token(spelling);
  for (const auto& [from, to, dropped_in_first_token] : rules.replacements) {
    const bool dropped = dropped_in_first_token && at_first_token_;
    token = absl::StrReplaceAll(token, {{from, dropped ? std::string() : to}});
  }
  if (rules.bytes == DecoderRules::Bytes::kByteLevel) return FromByteLevel(token).value_or(token);
  if (rules.bytes == DecoderRules::Bytes::kFallback) {
    if (const std::optional<uint8_t> byte = FromFallbackToken(token)) {
      return {static_cast<char>(*byte)};
    }
  }
  return token;
}

void Detokenizer::Drain(bool at_end, std::string& text) {
  // Byte-level decoding replaces a broken character as a whole, and byte fallback each byte of it.
  const bool replace_each_byte = parts_->pipeline.decoder.bytes == DecoderRules::Bytes::kFallback;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    size_t length = ValidPrefixLength(rest);
    if (length == CharacterLength(rest[0])) {
      const bool dropped = spaces_to_drop_ > 0 && rest[0] == ' ';
      if (!dropped) text += rest.substr(0, length);
      spaces_to_drop_ = dropped ? spaces_to_drop_ - 1 : 0;
    } else if (length == rest.size() && !at_end) {
      break;
    } else {
      text += "\uFFFD";
      spaces_to_drop_ = 0;
      if (replace_each_byte || length == 0) length = 1;
    }
    rest.remove_prefix(length);
  }
  pending_.erase(0, pending_.size() - rest.size());
}

}  // namespace bitsift
