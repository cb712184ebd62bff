// A conversation, as every API gives it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace bitsift {

// A function that the model may ask for.
struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // A JSON Schema, as the text of an object. Empty: it takes none.
  bool strict = false;     // Whether the schema is enforced even where a call is not.
};

struct ToolCall {
  std::string id;  // May be empty.
  std::string name;
  std::string arguments;  // The text of a JSON object. Empty stands for {}.
};

// A piece of a call that a reply makes. The pieces with one index add up to the call.
struct ToolCallPart {
  int index = 0;
  std::string id;  // This and the name come in a call's first piece alone.
  std::string name;
  std::string arguments;
};

// Joins the pieces of one call where the two lists meet.
void AppendParts(const std::vector<ToolCallPart>& parts, std::vector<ToolCallPart>& earlier);

struct ChatMessage {
  std::string role;
  std::string content;
  std::vector<ToolCall> tool_calls;  // Only in the role "assistant".
  std::string tool_call_id;          // Of the call whose result this is.
};

struct Chat {
  // Of all its strings together.
  size_t Bytes() const;

  std::vector<ChatMessage> messages;
  std::vector<Tool> tools;
};

}  // namespace bitsift
