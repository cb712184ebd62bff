#include "clients/cpp/loadtest/prompts.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/status.h"
#include "base/utf8.h"

namespace bitsift {
namespace {

struct Line {
  int64_t number = 0;
  absl::string_view text;  // not empty, and with no space at either end
};

std::vector<Line> SplitLines(absl::string_view text) {
  std::vector<Line> lines;
  int64_t number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (!line.empty()) lines.push_back({number, line});
  }
  return lines;
}

// True of an array and of Python's notation too, so that they are refused and not sent as text. A
// prompt such as "{name} is" or "[INST]" is left alone.
bool BeginsAsJson(const Line& line) {
  const char first = line.text.front();
  if (first != '{' && first != '[') return false;
  const absl::string_view rest = absl::StripLeadingAsciiWhitespace(line.text.substr(1));
  return rest.empty() || absl::StrContains(first == '{' ? "\"'}" : "\"{", rest.front());
}

absl::StatusOr<std::vector<Prompt::Message>> ParseMessages(const Json& list) {
  if (!list.is_array() || list.empty()) {
    return Invalid("\"messages\" must be a list of objects with \"role\" and \"content\"");
  }
  std::vector<Prompt::Message> messages;
  for (const Json& item : list) {
    const auto role = GetMember<std::string>(item, "role");
    const auto content = GetMember<std::string>(item, "content");
    RETURN_IF_ERROR(WithContext(role.ok() ? content.status() : role.status(),
                                absl::StrFormat("message %d", messages.size() + 1)));
    messages.push_back({*role, *content});
  }
  return messages;
}

absl::StatusOr<Prompt> ParseObject(absl::string_view line) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject({line.data(), line.size()}));
  const Json* const messages = FindMember(object, "messages");
  const bool has_prompt = FindMember(object, "prompt") != nullptr;
  const bool has_text = FindMember(object, "text") != nullptr;
  if (const int inputs = has_prompt + has_text + (messages != nullptr); inputs != 1) {
    return Invalid("expected one of \"prompt\", \"text\" and \"messages\", got %d", inputs);
  }
  Prompt prompt;
  if (messages != nullptr) {
    ASSIGN_OR_RETURN(prompt.messages, ParseMessages(*messages));
  } else {
    const char* const key = has_prompt ? "prompt" : "text";
    ASSIGN_OR_RETURN(prompt.text, GetMember<std::string>(object, key));
    if (prompt.text.empty()) return Invalid("\"%s\" is empty", key);
  }
  if (const Json* const limit = FindMember(object, "max_tokens")) {
    constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
    // pandas writes 16.0 in a column that has gaps.
    const double value = limit->is_number() ? limit->get<double>() : 0;
    if (value < 1 || value > kMost || value != static_cast<int32_t>(value)) {
      return Invalid("\"max_tokens\" must be a whole number from 1 to %d, got %.60s", kMost,
                     limit->dump());
    }
    prompt.max_tokens = static_cast<int32_t>(value);
  }
  return prompt;
}

}  // namespace

absl::StatusOr<std::vector<Prompt>> ParsePrompts(std::string_view bytes) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText("the file", bytes));
  const std::vector<Line> lines = SplitLines(text);
  if (lines.empty()) return Invalid("expected a prompt on each line, but the file is blank");

  const auto json = std::ranges::find_if(lines, BeginsAsJson);
  std::vector<Prompt> prompts;
  for (const Line& line : lines) {
    if (json == lines.end()) {
      prompts.push_back({.text = std::string(line.text)});
      continue;
    }
    if (line.text.front() != '{' || line.text.back() != '}') {
      return Invalid(
          "line %d: expected one whole JSON object on each line, as line %d begins like JSON",
          line.number, json->number);
    }
    absl::StatusOr<Prompt> prompt = ParseObject(line.text);
    if (!prompt.ok()) return WithContext(prompt.status(), absl::StrFormat("line %d", line.number));
    prompts.push_back(*std::move(prompt));
  }
  return prompts;
}

}  // namespace bitsift
