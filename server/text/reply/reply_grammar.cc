#include "server/text/reply/reply_grammar.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/grammar/schema_grammar.h"

namespace bitsift::text {
namespace {

using grammar::Builder;
using grammar::kEnd;
using grammar::kNever;
using grammar::NodeId;

NodeId MatchFormat(grammar::JsonText& json, const OutputFormat& format) {
  Builder& builder = json.builder();
  if (const auto* schema = std::get_if<MatchingSchema>(&format)) {
    return MatchSchema(json, schema->schema, {}, kEnd);
  }
  if (const auto* regex = std::get_if<MatchingRegex>(&format)) {
    const auto parsed = grammar::Regex::Parse(regex->pattern, grammar::Regex::Span::kWholeText);
    if (!parsed.ok()) return builder.Fail(parsed.status());
    return MatchRegex(builder, *parsed, std::bind_front(grammar::Utf8Character, std::ref(builder)),
                      kEnd);
  }
  const std::vector<std::string>& texts = std::get<OneOfTexts>(format).texts;
  if (texts.empty()) return builder.Fail(Invalid("the list of choices is empty"));
  NodeId options = kNever;
  for (const std::string& text : texts) {
    if (FindInvalidUtf8(text)) return builder.Fail(Invalid("a choice is not valid UTF-8"));
    options = builder.Either(options, builder.Text(text, kEnd));
  }
  return options;
}

// Matches the calls: from after the opening tag, if the notation writes one, to the end of the
// reply.
absl::StatusOr<NodeId> MatchCalls(grammar::JsonText& json, std::span<const Tool> tools,
                                  const ToolNotation& notation, bool one_call) {
  constexpr std::string_view kNoParameters = R"({"additionalProperties": false})";
  Builder& builder = json.builder();
  const NodeId call = builder.Placeholder();
  NodeId rest = builder.Text(notation.after, kEnd);
  if (!one_call && !notation.between.empty()) {
    rest = builder.Either(rest, builder.Text(notation.between, call));
  }
  rest = builder.Text("}", rest);
  NodeId options = kNever;
  for (const Tool& tool : tools) {
    const NodeId arguments = MatchSchema(
        json, tool.parameters.empty() ? kNoParameters : tool.parameters, {.arguments = true}, rest);
    RETURN_IF_ERROR(
        WithContext(builder.status(), absl::StrFormat("the tool \"%.60s\"", tool.name)));
    const NodeId key =
        builder.Text(absl::StrFormat(", \"%s\": ", notation.arguments_key), arguments);
    options = builder.Either(options, json.String(tool.name, key));
  }
  builder.AddOption(call, builder.Text("{\"name\": ", options));
  if (notation.bare) return call;
  // Mistral's tokenizers differ on whether a space follows the tag.
  const NodeId opened = builder.Text(notation.before.substr(notation.opening_tag.size()), call);
  return builder.Either(opened, builder.Text(" ", opened));
}

NodeId AnyByteBut(Builder& builder, std::string bytes, NodeId next) {
  std::ranges::sort(bytes);
  NodeId options = kNever;
  int first = 0;
  for (const char byte : bytes) {
    if (first < byte) options = builder.Either(options, builder.Byte(first, byte - 1, next));
    first = byte + 1;
  }
  return builder.Either(options, builder.Byte(first, UINT8_MAX, next));
}

// Matches free text, and continues at `calls` if the text contains the opening tag.
NodeId MatchTextUntilTag(Builder& builder, const ToolNotation& notation, NodeId calls) {
  const std::string_view tag = notation.opening_tag;
  // `matched[i]` is the node for a text that ends with the tag's first i bytes.
  std::vector<NodeId> matched(tag.size() + 1, calls);
  std::generate_n(matched.begin(), tag.size(), [&] { return builder.Placeholder(); });
  for (size_t count = 0; count < tag.size(); ++count) {
    for (const NodeId option : {kEnd, builder.Text(tag.substr(count, 1), matched[count + 1]),
                                builder.Text(tag.substr(0, 1), matched[1]),
                                AnyByteBut(builder, {tag[0], tag[count]}, matched[0])}) {
      builder.AddOption(matched[count], option);
    }
  }
  if (!notation.bare) return matched[0];
  // A brace at the start would be read as a call, after white space too.
  return builder.Either(
      builder.Text(tag.substr(0, 1), matched[1]),
      AnyByteBut(builder, absl::StrCat("{ \t\n\v\f\r", std::string(1, tag[0])), matched[0]));
}

}  // namespace

absl::StatusOr<ReplyRules> ReplyRules::Create(const OutputFormat& format,
                                              std::span<const Tool> tools, const ToolChoice& choice,
                                              const ToolNotation* notation) {
  ReplyRules rules;
  rules.format_ = &format;
  rules.notation_ = notation;
  rules.must_call_ = choice.mode == ToolChoice::Mode::kRequired || !choice.name.empty();
  rules.one_call_ = choice.one_call || !choice.name.empty();
  if (rules.must_call_ && tools.empty())
    return Invalid("tool_choice asks for a call, but there are no tools");
  if (!choice.name.empty()) {
    const auto named = std::ranges::find(tools, choice.name, &Tool::name);
    if (named == tools.end())
      return Invalid("tool_choice: there is no tool \"%.60s\"", choice.name);
    tools = {named, 1};
  } else if (choice.mode == ToolChoice::Mode::kNone) {
    tools = {};
  }
  if (notation != nullptr) {
    rules.tools_ = tools;
  } else if (rules.must_call_) {
    return absl::FailedPreconditionError(
        "a call cannot be enforced, since this model's chat template has none of the notations of "
        "Hermes and Qwen, Llama 3, and Mistral (see --chat-template)");
  }
  if (const size_t bytes = rules.needs_grammar() ? rules.Key().size() : 0;
      bytes > kMaxFormatBytes) {
    return Invalid("the format and the tools' schemas must have at most %d KiB, but have %d",
                   kMaxFormatBytes >> 10, (bytes + 1023) >> 10);
  }
  return rules;
}

bool ReplyRules::needs_grammar() const {
  return !std::holds_alternative<std::monostate>(*format_) || must_call_ ||
         std::ranges::any_of(tools_, &Tool::strict);
}

std::string ReplyRules::Key() const {
  std::string key = absl::StrFormat("%d%d%d", format_->index(), must_call_, one_call_);
  const auto add = [&key](const std::string& text) {
    absl::StrAppend(&key, text.size(), ":", text);
  };
  if (const auto* choices = std::get_if<OneOfTexts>(format_))
    std::ranges::for_each(choices->texts, add);
  if (const auto* regex = std::get_if<MatchingRegex>(format_)) add(regex->pattern);
  if (const auto* schema = std::get_if<MatchingSchema>(format_)) add(schema->schema);
  for (const Tool& tool : tools_) {
    key += '/';
    add(tool.name);
    add(tool.parameters);
  }
  return key;
}

absl::StatusOr<grammar::Grammar> ReplyRules::Compile() const {
  Builder builder;
  grammar::JsonText json(builder);
  NodeId start = kNever;
  NodeId calls = kNever;
  if (!tools_.empty()) {
    ASSIGN_OR_RETURN(calls, MatchCalls(json, tools_, *notation_, one_call_));
    start = builder.Either(builder.Text(notation_->opening_tag, calls),
                           notation_->bare ? calls : kNever);
  }
  if (!must_call_) {
    start = builder.Either(start, std::holds_alternative<std::monostate>(*format_)
                                      ? MatchTextUntilTag(builder, *notation_, calls)
                                      : MatchFormat(json, *format_));
  }
  absl::StatusOr<grammar::Grammar> compiled = std::move(builder).Finish(start);
  RETURN_IF_ERROR(WithContext(compiled.status(), must_call_ ? "the tools" : "the format"));
  return compiled;
}

}  // namespace bitsift::text
