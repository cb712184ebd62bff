#include "clients/cpp/loadtest/conversation.h"

#include <utility>

#include "clients/cpp/replies.h"

namespace bitsift {
namespace {

bool IsReply(const text::ChatMessage& message) { return message.role == "assistant"; }

void AppendMessage(const text::ChatMessage& message, v1::GenerateRequest& request) {
  v1::ChatMessage& copy = AddMessage(message.role, message.content, request);
  copy.set_reasoning(message.reasoning);
  copy.set_tool_call_id(message.tool_call_id);
  for (const text::ToolCall& call : message.tool_calls) {
    v1::ToolCall& call_copy = *copy.add_tool_calls();
    call_copy.set_id(call.id);
    call_copy.set_name(call.name);
    call_copy.set_arguments(call.arguments);
  }
}

void AppendTools(const std::vector<text::Tool>& tools, v1::GenerateRequest& request) {
  for (const text::Tool& tool : tools) {
    v1::Tool& copy = *request.mutable_chat()->add_tools();
    copy.set_name(tool.name);
    copy.set_description(tool.description);
    copy.set_parameters(tool.parameters);
    copy.set_strict(tool.strict);
  }
}

}  // namespace

Conversation Conversation::Replay(v1::GenerateRequest settings, text::Chat script, int turns) {
  AppendTools(script.tools, settings);
  Conversation conversation(std::move(settings));
  conversation.script_ = std::move(script.messages);
  conversation.turns_left_ = turns - 1;
  // A greeting that opens the chat answers nothing, and so belongs to the first request.
  for (const text::ChatMessage& message : conversation.script_) {
    if (message.role != "system" && !IsReply(message)) break;
    AppendMessage(message, conversation.request_);
    ++conversation.next_;
  }
  conversation.AppendRun(/*of_replies=*/false);
  return conversation;
}

Conversation Conversation::Whole(v1::GenerateRequest settings, const text::Chat& chat) {
  AppendTools(chat.tools, settings);
  for (const text::ChatMessage& message : chat.messages) AppendMessage(message, settings);
  return Conversation(std::move(settings));
}

bool Conversation::Advance(const std::string& reply) {
  size_t after = next_;
  while (after < script_.size() && IsReply(script_[after])) ++after;
  if (turns_left_ == 0 || after == script_.size()) return false;
  --turns_left_;
  if (script_[after].role == "tool") {
    AppendRun(/*of_replies=*/true);
  } else {
    AddMessage("assistant", reply, request_);
    next_ = after;
  }
  AppendRun(/*of_replies=*/false);
  return true;
}

void Conversation::AppendRun(bool of_replies) {
  for (; next_ < script_.size() && IsReply(script_[next_]) == of_replies; ++next_) {
    AppendMessage(script_[next_], request_);
  }
}

}  // namespace bitsift
