// The grammar that a request's format and tools ask of its reply.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/text/chat/chat.h"
#include "server/text/chat/tool_notation.h"
#include "server/text/common/output_format.h"
#include "server/text/grammar/grammar.h"

namespace bitsift::text {

// Points into the arguments of Create, and must not outlive them.
class ReplyRules {
 public:
  // `notation` is the model's, or null if we know none for it.
  static absl::StatusOr<ReplyRules> Create(const OutputFormat& format, std::span<const Tool> tools,
                                           const ToolChoice& choice, const ToolNotation* notation);

  // Whether tool calls are to be parsed out of the reply's text.
  bool finds_calls() const { return !tools_.empty(); }
  bool needs_grammar() const;

  // A cache key: two requests have the same key only if they have the same grammar.
  std::string Key() const;

  absl::StatusOr<grammar::Grammar> Compile() const;

 private:
  const OutputFormat* format_ = nullptr;
  std::span<const Tool> tools_;  // the tools that the model may call
  const ToolNotation* notation_ = nullptr;
  bool must_call_ = false;
  bool one_call_ = false;
};

}  // namespace bitsift::text
