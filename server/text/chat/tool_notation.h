// The formats in which models write tool calls.
#pragma once

#include <string_view>

namespace bitsift::text {

// A call is {"name": ..., arguments_key: {...}}. A reply's calls are written as `before`, the calls
// with `between` between them, and `after`.
struct ToolNotation {
  // Detects the notation from a chat template's source. Null if it is none that we know.
  static const ToolNotation* OfTemplate(std::string_view source);

  // The tags that open a call and, if not empty, close it. A tag's first character does not recur
  // in the tag, so matching one needs no backtracking.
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
  // Later models of the Hermes and Mistral lineages keep the tag, but write no JSON object after
  // it.
  if (has(kHermesNotation.opening_tag) && !has("<function=") && !has("<arg_key>")) {
    return &kHermesNotation;
  }
  if (has(kMistralNotation.opening_tag) && !has("[ARGS]")) return &kMistralNotation;
  return has("<|start_header_id|>") && has("ipython") ? &kLlama3Notation : nullptr;
}

}  // namespace bitsift::text
