#include "server/text/tokenizer/components/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/check.h"
#include "base/sharing/interruption.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/tokenizer/components/regex_dialect.h"
#include "server/text/tokenizer/components/unicode_versions.h"

namespace bitsift::text {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// A copy of the text with each character replaced by StandInFor, or an empty string if that changes
// none.
std::string WithStandIns(std::string_view text) {
  std::string copy;
  for (size_t offset = 0; offset < text.size(); offset += CharacterLength(text[offset])) {
    if (CharacterLength(text[offset]) < 3) continue;
    const auto [code, length] = CharacterAt(text, offset);
    const char32_t stand_in = StandInFor(code);
    if (stand_in == code) continue;
    if (copy.empty()) copy = text;
    copy.replace(offset, length, ToUtf8(stand_in));
  }
  return copy;
}

// Searches one text again and again, and bounds the backtracking of all searches together. PCRE2
// limits only a single search, and does not report its work. So a search that hits its limit is
// charged that limit, and repeated with twice as much.
class Searcher {
 public:
  Searcher(const pcre2_code* regex, std::string_view text)
      : regex_(regex), text_(text), budget_(kLeastBudget + kBudgetPerByte * text.size()) {}

  // Returns what pcre2_match does.
  int Search(size_t from) {
    for (size_t limit = kFreeLimit;; limit *= 2) {
      pcre2_set_match_limit(context_.get(), std::min<size_t>(limit, UINT32_MAX));
      int result = Match(from);
      if (result == PCRE2_ERROR_JIT_STACKLIMIT && stack_ == nullptr) {
        stack_.reset(pcre2_jit_stack_create(kLeastStack, kLeastStack + kStackPerByte * text_.size(),
                                            nullptr));
        pcre2_jit_stack_assign(context_.get(), nullptr, stack_.get());
        result = Match(from);
      }
      if (result != PCRE2_ERROR_MATCHLIMIT || limit > budget_) return result;
      budget_ -= limit;
    }
  }

  ByteRange match() const {
    const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data_.get());
    return {offsets[0], offsets[1]};
  }

 private:
  static constexpr size_t kFreeLimit = 256;
  // A search may cross the whole text a few times, as `\s*[\r\n]+` does on a run of spaces.
  static constexpr size_t kBudgetPerByte = 64;
  static constexpr size_t kLeastBudget = 1'000'000;
  // A repeated group takes stack for each repeat, and PCRE2's own has room for about a thousand.
  // A larger one is only reserved, and takes memory as far as it is used.
  static constexpr size_t kLeastStack = 1 << 16;
  static constexpr size_t kStackPerByte = 64;

  int Match(size_t from) {
    return pcre2_match(regex_, reinterpret_cast<PCRE2_SPTR>(text_.data()), text_.size(), from,
                       PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
  }

  const pcre2_code* regex_;
  std::string_view text_;
  size_t budget_;
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  std::unique_ptr<pcre2_jit_stack, decltype(&pcre2_jit_stack_free)> stack_{nullptr,
                                                                           pcre2_jit_stack_free};
};

}  // namespace

TextPattern TextPattern::Literal(std::string text) {
  DCHECK(!text.empty());
  TextPattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

absl::StatusOr<TextPattern> TextPattern::Regex(const std::string& expression) {
  ASSIGN_OR_RETURN(const std::string translated, ToPcre2Syntax(expression));
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(
      reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) {
    return Invalid("%s at byte %d of the regular expression %.200s", ErrorText(error), offset,
                   translated);
  }
  // If JIT compilation fails, as it does without executable memory, pcre2_match interprets.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  TextPattern pattern;
  pattern.regex_.reset(code, pcre2_code_free);
  return pattern;
}

absl::Status TextPattern::ForEachMatch(std::string_view text, Visitor visit) const {
  if (regex_ != nullptr) {
    const std::string copy = WithStandIns(text);
    return ForEachRegexMatch(copy.empty() ? text : copy, visit);
  }
  for (size_t begin = FindText(text, literal_); begin != std::string_view::npos;
       begin = FindText(text, literal_, begin + literal_.size())) {
    RETURN_IF_ERROR(visit({begin, begin + literal_.size()}));
  }
  return absl::OkStatus();
}

absl::Status TextPattern::ForEachRegexMatch(std::string_view text, Visitor visit) const {
  Searcher searcher(regex_.get(), text);
  std::optional<size_t> previous_end;
  for (size_t from = 0; from <= text.size();) {
    if (Interrupted()) return absl::CancelledError("tokenizing was interrupted");
    const int result = searcher.Search(from);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      return Invalid("the tokenizer's regular expression failed on this text: %s",
                     ErrorText(result));
    }
    const ByteRange match = searcher.match();
    if (match.end == previous_end) {  // An empty match counts once, and not right after another.
      from += from < text.size() ? CharacterLength(text[from]) : 1;
      continue;
    }
    RETURN_IF_ERROR(visit(match));
    previous_end = match.end;
    from = match.end;
  }
  return absl::OkStatus();
}

}  // namespace bitsift::text
