#include "server/records/json_layout.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace bitsift::records {
namespace {

absl::string_view Skip(absl::string_view text, absl::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

absl::string_view FirstLine(absl::string_view text) { return text.substr(0, text.find('\n')); }

bool StartsWithQuote(absl::string_view text) {
  return absl::StartsWith(text, "\"") || absl::StartsWith(text, "'");
}

// What follows the string that `text` starts with. Nothing if its line ends first.
std::optional<absl::string_view> AfterString(absl::string_view text) {
  for (size_t at = 1; at < text.size() && text[at] != '\n'; ++at) {
    if (text[at] == text[0]) return text.substr(at + 1);
    if (text[at] == '\\' && text.substr(at + 1, 1) != "\n") ++at;
  }
  return std::nullopt;
}

// True of `["a", "b"` and of a line `["a"]`, but not of `["Jaws"] is a film`.
bool StartsAsStringList(absl::string_view text) {
  if (!absl::StartsWith(text, "[")) return false;
  const absl::string_view first = Skip(text, "[ \t\n");
  if (!StartsWithQuote(first)) return false;
  const std::optional<absl::string_view> after = AfterString(first);
  if (!after) return Skip(FirstLine(text), "[ \t").empty();
  absl::string_view rest = absl::StripLeadingAsciiWhitespace(*after);
  if (absl::StartsWith(rest, "]")) return Skip(FirstLine(rest), "], \t").empty();
  absl::ConsumePrefix(&rest, ",");
  rest = Skip(rest, "] \t\n");
  return rest.empty() || StartsWithQuote(rest) || StartsAsJsonObject(rest);
}

// Whether `text` is only lists of numbers, such as token ids. A footnote's "[1]" has words after
// it.
bool IsNumberLists(absl::string_view text) {
  return absl::StartsWith(text, "[") && Skip(text, "[]0123456789,.- \t\n").empty();
}

// How many of a file's lines are of each kind. Comments and code fences are not counted.
struct LineKinds {
  void Count(absl::string_view line) {
    if (line[0] == '#' || absl::StartsWith(line, "//") || absl::StartsWith(line, "```")) return;
    ++all;
    const std::optional<absl::string_view> after =
        line[0] == '"' ? AfterString(line) : std::nullopt;
    const absl::string_view rest = absl::StripLeadingAsciiWhitespace(after.value_or(""));
    if (Skip(line, "[]{}, \t").empty()) {
      ++brackets;
    } else if (StartsAsJsonObject(line) || StartsAsStringList(line) || IsMemberValue(rest)) {
      ++structures;
    } else if (after && (rest.empty() || rest == ",")) {
      ++strings;
      has_escape |= absl::StrContains(line, '\\');
    } else if (line[0] == '"' && !after) {
      ++open_strings;
    }
  }

  // True of what follows a member's name, but not of a term's definition in words.
  static bool IsMemberValue(absl::string_view rest) {
    if (!absl::ConsumePrefix(&rest, ":")) return false;
    rest = absl::StripLeadingAsciiWhitespace(rest);
    return !rest.empty() && absl::StrContains("\"[{-0123456789", rest[0]);
  }

  int64_t all = 0;
  int64_t brackets = 0;    // lines of only brackets and commas
  int64_t structures = 0;  // lines that start an object, a list or a member
  int64_t strings = 0;
  int64_t open_strings = 0;  // lines that start a string and do not close it
  bool has_escape = false;   // in one of the strings
};

}  // namespace

size_t JsonValueLength(absl::string_view text) {
  if (text.empty() || !absl::StrContains("\"[{", text[0])) return 0;
  int64_t depth = 0;
  for (size_t at = 0; at < text.size();) {
    if (text[at] == '"') {
      const std::optional<absl::string_view> after = AfterString(text.substr(at));
      if (!after) return std::min(text.find('\n', at), text.size());
      at = text.size() - after->size();
    } else {
      depth += (text[at] == '[' || text[at] == '{') - (text[at] == ']' || text[at] == '}');
      ++at;
    }
    if (depth == 0) return at;
  }
  return text.size();
}

bool StartsAsJsonObject(absl::string_view text) {
  text = Skip(text, "[ \t\n");
  if (!absl::ConsumePrefix(&text, "{")) return false;
  text = absl::StripLeadingAsciiWhitespace(text);
  if (absl::StartsWith(text, "}")) return Skip(FirstLine(text), "}], \t").empty();
  if (!StartsWithQuote(text)) return false;
  // A name has a colon after it, unless the file is cut there.
  const absl::string_view rest = Skip(AfterString(text).value_or(""), " \t");
  return FirstLine(rest).empty() || rest[0] == ':' || StartsWithQuote(rest);
}

bool LooksLikeJson(absl::string_view text, RecordUse use) {
  text = absl::StripAsciiWhitespace(text);
  if (StartsAsJsonObject(text) || StartsAsStringList(text) || IsNumberLists(text)) return true;
  LineKinds lines;
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    lines.Count(absl::StripAsciiWhitespace(line));
  }
  // Records under a title, or after a first line that is damaged.
  const int64_t json_lines = lines.brackets + lines.structures + lines.strings;
  if (2 * json_lines >= lines.all && (lines.structures > 0 || lines.has_escape)) return true;
  if (lines.strings == 0) return false;
  if (use == RecordUse::kPrompts && 2 * json_lines > lines.all) return true;
  // A story may have most of its lines in quotes, so with no escape in them every line must be
  // JSON.
  return json_lines + lines.open_strings == lines.all;
}

}  // namespace bitsift::records
