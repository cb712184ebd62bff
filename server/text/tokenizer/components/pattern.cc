#include "server/text/tokenizer/components/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/check.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/tokenizer/components/unicode_versions.h"

namespace bitsift::text {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The first construct that PCRE2 would accept with another meaning than Oniguruma gives it.
std::optional<std::string> FindForeignSyntax(std::string_view expression) {
  bool in_class = false;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string_view pair = expression.substr(i, 2);
    if (pair[0] == '\\') {
      if (pair.find_first_of("wWbBhHvK") != std::string_view::npos) return std::string(pair);
      ++i;
    } else if (in_class && (pair[0] == '[' || pair == "&&")) {
      return "a nested or intersected character class";
    } else if (pair[0] == '[' || pair[0] == ']') {
      in_class = pair[0] == '[';
    }
  }
  return std::nullopt;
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
      const int result =
          pcre2_match(regex_, reinterpret_cast<PCRE2_SPTR>(text_.data()), text_.size(), from,
                      PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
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

  const pcre2_code* regex_;
  std::string_view text_;
  size_t budget_;
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

TextPattern TextPattern::Literal(std::string text) {
  DCHECK(!text.empty());
  TextPattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

absl::StatusOr<TextPattern> TextPattern::Regex(const std::string& expression) {
  if (const std::optional<std::string> foreign = FindForeignSyntax(expression)) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s in the regular expression %.200s is not supported", *foreign, expression));
  }
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(
      reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) {
    return Invalid("%s at byte %d of the regular expression %.200s", ErrorText(error), offset,
                   expression);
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
