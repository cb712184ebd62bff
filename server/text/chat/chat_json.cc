#include "server/text/chat/chat_json.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"

namespace bitsift::text {
namespace {

std::string ReadContent(const JsonFields& message) {
  const OrderedJson* content = message.Find("content");
  if (content == nullptr || !content->is_array())
    return message.Get<std::string>("content").value_or("");
  std::vector<std::string> texts;
  for (const JsonFields& part : message.Objects("content")) {
    const std::string type = part.Required("type");
    if (type != "text" && type != "refusal")
      part.FailType("type", "text, since bitsift runs only text models", type);
    texts.push_back(part.Required(type));
  }
  return absl::StrJoin(texts, "\n");
}

// Reads the "function" that a tool, a tool call and a tool_choice each wrap.
std::optional<JsonFields> ReadFunction(const JsonFields& wrapper) {
  if (const auto type = wrapper.Get<std::string>("type"); type && type != "function") {
    wrapper.FailType("type", "function", *type);
  }
  if (wrapper.Find("function") == nullptr) wrapper.Fail("function", "is missing");
  return wrapper.Object("function");
}

}  // namespace

ChatMessage ReadMessage(const JsonFields& fields) {
  ChatMessage message = {.role = fields.Required("role"),
                         .content = ReadContent(fields),
                         .tool_call_id = fields.Get<std::string>("tool_call_id").value_or("")};
  // "developer" is OpenAI's newer name for "system", and few templates know it.
  if (message.role == "developer") message.role = "system";
  if (message.role != "assistant" && fields.Find("content") == nullptr)
    fields.Fail("content", "is missing");
  for (const JsonFields& call : fields.Objects("tool_calls")) {
    if (const std::optional<JsonFields> function = ReadFunction(call)) {
      message.tool_calls.push_back({.id = call.Get<std::string>("id").value_or(""),
                                    .name = function->Required("name"),
                                    .arguments = function->JsonText("arguments").value_or("")});
    }
  }
  return message;
}

std::vector<Tool> ReadTools(const JsonFields& fields) {
  std::vector<Tool> tools;
  for (const JsonFields& tool : fields.Objects("tools")) {
    if (const std::optional<JsonFields> function = ReadFunction(tool)) {
      tools.push_back({.name = function->Required("name"),
                       .description = function->Get<std::string>("description").value_or(""),
                       .parameters = function->JsonText("parameters").value_or(""),
                       .strict = function->Get<bool>("strict").value_or(false)});
    }
  }
  return tools;
}

Chat ReadChat(const JsonFields& fields) {
  Chat chat;
  if (fields.Find("messages") == nullptr) fields.Fail("messages", "is missing");
  for (const JsonFields& message : fields.Objects("messages"))
    chat.messages.push_back(ReadMessage(message));
  chat.tools = ReadTools(fields);
  return chat;
}

ToolChoice ReadToolChoice(const JsonFields& fields) {
  ToolChoice choice = {.one_call = !fields.Get<bool>("parallel_tool_calls").value_or(true)};
  const OrderedJson* value = fields.Find("tool_choice");
  if (value == nullptr || *value == "auto") return choice;
  if (*value == "none") {
    choice.mode = ToolChoice::Mode::kNone;
  } else if (*value == "required") {
    choice.mode = ToolChoice::Mode::kRequired;
  } else if (!value->is_object()) {
    fields.FailType("tool_choice", "auto, none, required or a function", *value);
  } else if (const auto function = ReadFunction(*fields.Object("tool_choice"))) {
    choice.name = function->Required("name");
    if (choice.name.empty()) function->Fail("name", "is empty");
  }
  return choice;
}

}  // namespace bitsift::text
