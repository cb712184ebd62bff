#include "server/text/chat_template.h"

#include "base/status.h"
#include "server/text/utf8.h"

namespace bitsift {
namespace {

using jinja::Value;

// These choose a turn and are not free text, so a template may build a control token from one, as
// with '<|' + role + '|>'.
bool IsStandardRole(std::string_view role) {
  return role == "system" || role == "developer" || role == "user" || role == "assistant" ||
         role == "tool";
}

absl::Status CheckMessages(std::span<const ChatMessage> messages) {
  if (messages.empty() || messages.size() > ChatTemplate::kMaxMessages) {
    return Invalid("a chat must have 1 to %d messages, got %d", ChatTemplate::kMaxMessages,
                   messages.size());
  }
  size_t bytes = 0;
  for (size_t i = 0; i < messages.size(); ++i) {
    const auto& [role, content] = messages[i];
    bytes += role.size() + content.size();
    if (bytes > ChatTemplate::kMaxMessageBytes) {
      return Invalid("the messages must have at most %d bytes together",
                     ChatTemplate::kMaxMessageBytes);
    }
    if (role.empty()) return Invalid("message %d has no role, such as \"user\"", i);
    if (FindInvalidUtf8(role) || FindInvalidUtf8(content)) {
      return Invalid("message %d is not valid UTF-8", i);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ChatTemplate> ChatTemplate::Parse(
    std::string_view source, std::map<std::string, std::string> special_tokens) {
  ASSIGN_OR_RETURN(jinja::Template parsed, jinja::Template::Parse(source));
  return ChatTemplate(std::move(parsed), std::move(special_tokens));
}

absl::StatusOr<MarkedText> ChatTemplate::Render(std::span<const ChatMessage> messages) const {
  RETURN_IF_ERROR(CheckMessages(messages));
  const std::vector<Value> keys = {Value::String("role"), Value::String("content")};
  std::vector<Value> list;
  list.reserve(messages.size());
  for (const auto& [role, content] : messages) {
    list.push_back(Value::Dict(keys, {Value::String(MarkedText(role, !IsStandardRole(role))),
                                      Value::String(MarkedText(content, /*marked=*/true))}));
  }
  jinja::Variables variables = {{"messages", Value::List(std::move(list))},
                                {"add_generation_prompt", Value::Bool(true)},
                                {"tools", Value::None()},
                                {"documents", Value::None()}};
  for (const auto& [name, text] : special_tokens_) variables[name] = Value::String(text);

  absl::StatusOr<MarkedText> prompt = template_.Render(std::move(variables));
  RETURN_IF_ERROR(WithContext(prompt.status(), "the chat template"));
  return prompt;
}

}  // namespace bitsift
