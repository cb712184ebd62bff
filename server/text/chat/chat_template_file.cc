#include "server/text/chat/chat_template_file.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/json.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/chat/chat_template.h"
#include "server/text/common/tokenizer_config.h"

namespace bitsift::text {
namespace {

// Parses `text` as a JSON object, as members of one, or as the value of its "chat_template".
std::optional<Json> AsTemplateHolder(absl::string_view text) {
  absl::ConsumeSuffix(&text, ",");
  for (const std::string& json : {std::string(text), absl::StrCat("{", text, "}"),
                                  absl::StrCat("{\"chat_template\":", text, "}")}) {
    if (absl::StatusOr<Json> object = ParseJsonObject(json); object.ok()) return *std::move(object);
  }
  return std::nullopt;
}

absl::StatusOr<std::string> OnlyTemplateIn(const Json& holder) {
  const std::map<std::string, std::string> templates = TemplatesInJson(holder);
  if (templates.size() == 1) return templates.begin()->second;
  return Invalid("it is JSON with %d chat templates: expected one, for all chats",
                 templates.size());
}

// Whether a template's one line still has the escapes of a JSON or Python string. A backslash
// belongs only in a Jinja string, and a backslash that is doubled there would reach the prompt.
bool HasEscapesLeft(absl::string_view line) {
  bool in_tag = false;
  char quote = 0;
  for (; !line.empty(); line.remove_prefix(1)) {
    const auto at = [&](absl::string_view mark) { return absl::StartsWith(line, mark); };
    if (quote != 0) {
      if (at("\\\\n")) return true;
      if (line[0] == quote) quote = 0;
      if (line[0] == '\\' && line.size() > 1) line.remove_prefix(1);
    } else if (at("\\n") || at("\\t") || at("\\u") || at("\\\"") || at("\\'")) {
      return true;
    } else if (in_tag && (at("'") || at("\""))) {
      quote = line[0];
    } else {
      in_tag = in_tag ? !at("}}") && !at("%}") : at("{{") || at("{%");
    }
  }
  return false;
}

// Whether `line` assigns to chat_template, as in JSON, YAML, TOML or Python.
bool AssignsTemplate(absl::string_view line) {
  line = line.substr(std::min(line.find_first_not_of("{ \t\"'"), line.size()));
  absl::ConsumePrefix(&line, "tokenizer.");
  if (!absl::ConsumePrefix(&line, "chat_template")) return false;
  const size_t sign = line.find_first_not_of(" \"'");
  return sign != line.npos && (line[sign] == ':' || line[sign] == '=');
}

// Refuses quotes, escapes, a key or a code fence that were copied along with a template, in a text
// that is not valid JSON. They are valid Jinja too, and would be written into every prompt. These
// heuristics are not applied to a model's own template.
absl::Status CheckWasCopiedAlone(absl::string_view text) {
  const std::vector<absl::string_view> lines = absl::StrSplit(text, '\n');
  std::vector<absl::string_view> with_tags;
  std::ranges::copy_if(lines, std::back_inserter(with_tags), [](absl::string_view line) {
    return absl::StrContains(line, "{{") || absl::StrContains(line, "{%");
  });
  const bool is_quoted =
      absl::StrContains("\"'", text[0]) &&
      (text.substr(1, 1) == "{" || absl::StripSuffix(text, ",").back() == text[0]);
  const bool is_escaped = with_tags.size() == 1 && HasEscapesLeft(with_tags[0]);
  const auto is_fence = [](absl::string_view line) { return absl::StartsWith(line, "```"); };
  const auto fence = std::ranges::find_if(lines, is_fence);
  const bool is_fenced =
      fence != lines.end() && !with_tags.empty() && fence->data() < with_tags[0].data() &&
      absl::StrContains(text.substr(with_tags.back().data() - text.data()), "\n```");
  const char* found = nullptr;
  if (is_fenced) found = "it is in a Markdown code fence";
  if (std::ranges::any_of(lines, AssignsTemplate))
    found = "it has the name chat_template before it, but is not valid JSON";
  if (is_quoted || is_escaped)
    found = "it has the quotes or escapes of JSON, but is not valid JSON";
  if (found == nullptr) return absl::OkStatus();
  return Invalid(
      "%s: give the Jinja text alone, or the whole JSON file that it was copied from. A template "
      "that is meant to be so can be given as a JSON string",
      found);
}

absl::StatusOr<MarkedText> RenderGreeting(const std::string& source) {
  ASSIGN_OR_RETURN(const ChatTemplate parsed,
                   ChatTemplate::Parse(source, {{"bos_token", "<s>"}, {"eos_token", "</s>"}}));
  return parsed.Render({.messages = {{"user", "Hello"}}});
}

std::string WithoutTrailingSpace(absl::string_view source) {
  std::string tidy;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripTrailingAsciiWhitespace(source), '\n')) {
    absl::StrAppend(&tidy, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return tidy;
}

absl::Status CheckIsChatTemplate(const std::string& source) {
  RETURN_IF_ERROR(ChatTemplate::Parse(source, {}).status());
  // Only UNIMPLEMENTED counts: another failure may be due to the sample chat, or to special tokens
  // that the sample lacks.
  const absl::StatusOr<MarkedText> prompt = RenderGreeting(source);
  if (absl::IsUnimplemented(prompt.status())) return prompt.status();
  if (prompt.ok() && prompt->marks().empty()) return Invalid("it does not write a user's message");
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckIsBareTemplate(std::string_view bytes) {
  ASSIGN_OR_RETURN(const std::string source, DecodeText("it", bytes));
  const absl::string_view text = absl::StripAsciiWhitespace(source);
  if (absl::StartsWith(text, "```") && absl::EndsWith(text, "\n```")) {
    return Invalid("it is in a Markdown code fence: remove its first and last lines");
  }
  if (text.empty() || !AsTemplateHolder(text)) return absl::OkStatus();
  return Invalid("it is written as JSON: expected the Jinja text, with no quotes or escapes");
}

absl::StatusOr<std::string> ParseChatTemplateFile(std::string_view bytes) {
  ASSIGN_OR_RETURN(std::string source, DecodeText("it", bytes));
  const absl::string_view text = absl::StripAsciiWhitespace(source);
  if (text.empty()) return Invalid("it is empty");
  if (const std::optional<Json> holder = AsTemplateHolder(text)) {
    ASSIGN_OR_RETURN(source, OnlyTemplateIn(*holder));
  } else {
    RETURN_IF_ERROR(CheckWasCopiedAlone(text));
  }
  RETURN_IF_ERROR(CheckIsBareTemplate(source));
  RETURN_IF_ERROR(CheckIsChatTemplate(source));
  return source;
}

absl::StatusOr<std::string> ReadChatTemplateFile(const std::filesystem::path& path) {
  // A model's weights, named by mistake, are not read to the end.
  constexpr uintmax_t kMaxFileBytes = 16 << 20;
  std::error_code error;
  if (const uintmax_t size = std::filesystem::file_size(path, error);
      !error && size > kMaxFileBytes) {
    return Invalid("%s: expected at most %d bytes, got %d", path.string(), kMaxFileBytes, size);
  }
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<std::string> source = ParseChatTemplateFile(bytes);
  RETURN_IF_ERROR(WithContext(source.status(), path.string()));
  return source;
}

bool WritesTrailingSpace(std::string_view bytes) {
  // A template that cannot be read or rendered writes no prompt, and fails where it is used.
  const absl::StatusOr<std::string> source = DecodeText("it", bytes);
  if (!source.ok()) return false;
  const absl::StatusOr<MarkedText> prompt = RenderGreeting(*source);
  const absl::StatusOr<MarkedText> tidy = RenderGreeting(WithoutTrailingSpace(*source));
  return prompt.ok() && tidy.ok() && prompt->view() != tidy->view();
}

}  // namespace bitsift::text
