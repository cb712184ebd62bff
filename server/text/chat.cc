#include "server/text/chat.h"

namespace bitsift {

size_t Chat::Bytes() const {
  size_t bytes = 0;
  for (const ChatMessage& message : messages) {
    bytes += message.role.size() + message.content.size() + message.tool_call_id.size();
    for (const auto& [id, name, arguments] : message.tool_calls) {
      bytes += id.size() + name.size() + arguments.size();
    }
  }
  for (const auto& [name, description, parameters] : tools) {
    bytes += name.size() + description.size() + parameters.size();
  }
  return bytes;
}

}  // namespace bitsift
