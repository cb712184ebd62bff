// The ways in which models write calls of tools.
#pragma once

#include <string_view>

namespace bitsift {

// A call is {"name": ..., arguments_key: {...}}. A reply's calls are written as `before`, the calls
// with `between` between them, and `after`.
struct ToolNotation {
  // The one that a chat template teaches, or null.
  static const ToolNotation* OfTemplate(std::string_view source);

  // What announces a call, and may close it. Neither's first character recurs in it.
  std::string_view opening_tag;
  std::string_view closing_tag;
  // Whether a call may go without a tag, at the start of a reply.
  bool bare = false;

  std::string_view arguments_key;
  std::string_view before;
  std::string_view between;  // empty if the template takes one call a turn
  std::string_view after;
};

inline constexpr ToolNotation kHermesNotation = {.opening_tag = "<tool_call>",
                                                 .closing_tag = "</tool_call>",
                                                 .arguments_key = "arguments",
                                                 .before = "<tool_call>\n",
                                                 .between = "\n</tool_call>\n<tool_call>\n",
                                                 .after = "\n</tool_call>"};

inline constexpr ToolNotation kLlama3Notation = {
    .opening_tag = "<|python_tag|>", .bare = true, .arguments_key = "parameters"};

inline constexpr ToolNotation kMistralNotation = {.opening_tag = "[TOOL_CALLS]",
                                                  .arguments_key = "arguments",
                                                  .before = "[TOOL_CALLS][",
                                                  .between = ", ",
                                                  .after = "]"};

inline const ToolNotation* ToolNotation::OfTemplate(std::string_view source) {
  const auto has = [&](std::string_view text) {
    return source.find(text) != std::string_view::npos;
  };
  // Later models of two families keep the tag, and write no JSON object after it.
  if (has(kHermesNotation.opening_tag) && !has("<function=") && !has("<arg_key>")) {
    return &kHermesNotation;
  }
  if (has(kMistralNotation.opening_tag) && !has("[ARGS]")) return &kMistralNotation;
  return has("<|start_header_id|>") && has("ipython") ? &kLlama3Notation : nullptr;
}

}  // namespace bitsift
