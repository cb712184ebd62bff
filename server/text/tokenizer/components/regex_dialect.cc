#include "server/text/tokenizer/components/regex_dialect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <optional>

#include "absl/strings/str_format.h"

namespace bitsift::text {
namespace {

bool IsScript(std::string_view name) {
  const std::string probe = absl::StrFormat("\\p{sc:%s}", name);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(probe.data()), probe.size(),
                                   PCRE2_UTF, &error, &offset, nullptr);
  const bool compiles = code != nullptr;
  pcre2_code_free(code);
  return compiles;
}

// To PCRE2, \p{Han} also has the characters that the script shares with others, such as its
// punctuation. \p{sc:Han} does not.
std::string NarrowScripts(std::string_view expression) {
  constexpr size_t kLongestProperty = 40;
  std::string result;
  while (!expression.empty()) {
    const std::string_view start = expression.substr(0, kLongestProperty);
    const size_t end = start.find('}');
    const bool is_property =
        (start.starts_with("\\p{") || start.starts_with("\\P{")) && end != std::string_view::npos;
    const std::string_view taken = start.substr(0, is_property ? 3 : start[0] == '\\' ? 2 : 1);
    result += taken;
    if (is_property && IsScript(start.substr(3, end - 3))) result += "sc:";
    expression.remove_prefix(taken.size());
  }
  return result;
}

// The length of the plain members at the start of a character class.
size_t MembersLength(std::string_view text) {
  size_t end = 0;
  while (end < text.size() && text[end] != '[' && text[end] != ']' && text.substr(end, 2) != "&&")
    end += text[end] == '\\' ? 2 : 1;
  return std::min(end, text.size());
}

// Writes [A&&[^B]], which is A without B, with a lookahead.
std::string ExpandSubtractions(std::string_view expression) {
  std::string result;
  const auto take = [&expression](size_t length) {
    const std::string_view taken = expression.substr(0, length);
    expression.remove_prefix(taken.size());
    return taken;
  };
  const auto is_plain = [](std::string_view members) {
    return !members.empty() && members[0] != '^';
  };
  while (!expression.empty()) {
    if (expression[0] != '[') {
      result += take(expression[0] == '\\' ? 2 : 1);
      continue;
    }
    const std::string_view kept = take(1 + MembersLength(expression.substr(1))).substr(1);
    const std::string_view rest = expression.starts_with("&&[^") ? expression.substr(4) : "";
    const std::string_view removed = rest.substr(0, MembersLength(rest));
    if (is_plain(kept) && is_plain(removed) && rest.substr(removed.size()).starts_with("]]")) {
      absl::StrAppendFormat(&result, "(?:(?![%s])[%s])", removed, kept);
      take(4 + removed.size() + 2);
    } else {
      // A nested class is left as it is, to be refused.
      absl::StrAppendFormat(&result, "[%s%s", kept, take(1));
    }
  }
  return result;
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

}  // namespace

absl::StatusOr<std::string> ToPcre2Syntax(std::string_view expression) {
  std::string translated = ExpandSubtractions(NarrowScripts(expression));
  if (const std::optional<std::string> foreign = FindForeignSyntax(translated)) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s in the regular expression %.200s is not supported", *foreign, expression));
  }
  return translated;
}

}  // namespace bitsift::text
