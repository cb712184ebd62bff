#include "server/text/chat/chat_template.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/chat/chat_variables.h"

namespace bitsift::text {
namespace {

using jinja::Value;

// A tool-related part of a chat, which many templates ignore.
struct ToolPart {
  const char* name;
  // The strings that a template is sure to write if it supports this part.
  std::vector<std::string*> (*texts)(Chat& chat);
};

std::vector<std::string*> ToolNames(Chat& chat) {
  std::vector<std::string*> texts;
  texts.reserve(chat.tools.size());
  for (Tool& tool : chat.tools) texts.push_back(&tool.name);
  return texts;
}

std::vector<std::string*> CallNames(Chat& chat) {
  std::vector<std::string*> texts;
  for (ChatMessage& message : chat.messages) {
    for (ToolCall& call : message.tool_calls) texts.push_back(&call.name);
  }
  return texts;
}

std::vector<std::string*> Results(Chat& chat) {
  std::vector<std::string*> texts;
  for (ChatMessage& message : chat.messages) {
    if (message.role == "tool") texts.push_back(&message.content);
  }
  return texts;
}

constexpr auto kToolParts = std::to_array<ToolPart>({
    {"`tools`", ToolNames},
    {"`tool_calls`", CallNames},
    {"messages in the role \"tool\"", Results},
});

bool UsesTools(const Chat& chat) {
  return !chat.tools.empty() || std::ranges::any_of(chat.messages, [](const ChatMessage& message) {
    return !message.tool_calls.empty() || message.role == "tool";
  });
}

}  // namespace

absl::StatusOr<ChatTemplate> ChatTemplate::Parse(
    std::string_view source, std::map<std::string, std::string> special_tokens) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText("it", source));
  if (std::ranges::all_of(text, absl::ascii_isspace)) return Invalid("it is empty");
  ASSIGN_OR_RETURN(jinja::Template parsed, jinja::Template::Parse(text));
  return ChatTemplate(std::move(parsed), std::move(special_tokens));
}

absl::StatusOr<MarkedText> ChatTemplate::Run(const Chat& chat, bool add_generation_prompt) const {
  ASSIGN_OR_RETURN(jinja::Variables variables, ToVariables(chat));
  variables["add_generation_prompt"] = Value::Bool(add_generation_prompt);
  variables["documents"] = Value::None();
  for (const auto& [name, text] : special_tokens_) variables.emplace(name, Value::String(text));
  absl::StatusOr<MarkedText> prompt = template_.Render(std::move(variables));
  RETURN_IF_ERROR(WithContext(prompt.status(), "the chat template"));
  return prompt;
}

absl::StatusOr<MarkedText> ChatTemplate::Render(const Chat& chat,
                                                bool add_generation_prompt) const {
  ASSIGN_OR_RETURN(MarkedText prompt, Run(chat, add_generation_prompt));
  if (!UsesTools(chat)) return prompt;
  // The template ignores a part if changing the part leaves the prompt the same. The template's
  // source cannot tell: it may name `tools` and never write them, or write them only in some chats.
  for (const ToolPart& part : kToolParts) {
    Chat changed = chat;
    const std::vector<std::string*> texts = part.texts(changed);
    if (texts.empty()) continue;
    for (std::string* text : texts) *text = std::string(1, *text == "a" ? 'b' : 'a');
    const absl::StatusOr<MarkedText> other = Run(changed, add_generation_prompt);
    if (other.ok() && other->view() == prompt.view()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the chat template ignores %s, so the model would not see them; leave them out, or give "
          "the server another with --chat-template",
          part.name));
    }
  }
  return prompt;
}

std::string ChatTemplate::EndOfTurn() const {
  const std::string reply = "That is all.";
  const absl::StatusOr<MarkedText> text =
      Run({.messages = {{"user", "Hello"}, {"assistant", reply}}}, /*add_generation_prompt=*/false);
  const size_t start = text.ok() ? text->view().rfind(reply) : std::string::npos;
  if (start == std::string::npos) return "";
  return std::string(text->view().substr(start + reply.size()));
}

}  // namespace bitsift::text
