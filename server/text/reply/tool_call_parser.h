// A streaming parser that separates tool calls from a reply's text.
#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "server/text/chat/chat.h"
#include "server/text/chat/tool_notation.h"
#include "server/text/common/marked_text.h"
#include "server/text/common/token_text.h"

namespace bitsift::text {

// The result does not depend on how the text is chunked. Text that only looks like the start of a
// call, or names no tool that was offered, stays text. Not thread-safe.
class ToolCallParser {
 public:
  // `names` are the tools on offer. With `one_call`, the reply is over after its first call.
  ToolCallParser(const ToolNotation& notation, std::vector<std::string> names, bool one_call)
      : notation_(&notation), names_(std::move(names)), one_call_(one_call) {}

  // Push and Flush append the text and the calls that are now decided to `text` and `calls`.
  void Push(std::string_view piece, std::string& text, std::vector<ToolCallPart>& calls);
  void Flush(std::string& text, std::vector<ToolCallPart>& calls);

  // Whether the last bytes pushed may still turn out to be either text or a call.
  bool undecided() const { return !held_.empty(); }

  // Removes the bytes of tool calls from a token's share. Call it for each pushed token in order,
  // once the token's bytes are decided.
  void KeepText(TokenText& share);

  int count() const { return count_; }
  bool over() const { return one_call_ && count_ > 0 && phase_ == Phase::kAfterCall; }

 private:
  enum class Phase {
    kText,
    kAfterTag,
    kHeader,     // in a call's object, up to its arguments
    kArguments,  // in the arguments, which are streamed as they come
    kTrailer,    // in the call's object, after its arguments
    kAfterCall,
  };

  void Take(char byte);
  void TakeText(char byte);
  void TakeBetween(char byte);
  void TakeInObject(char byte);
  void TrackNesting(char byte);
  bool TryAnnounce(const std::string& object);
  void Hold(char byte);
  void Release();

  const ToolNotation* notation_;
  std::vector<std::string> names_;
  bool one_call_;

  Phase phase_ = Phase::kText;
  bool at_start_ = true;
  std::string held_;         // undecided bytes: text, unless they start a call
  size_t tag_bytes_ = 0;     // how many last bytes of `held_` may be the start of a tag
  size_t object_start_ = 0;  // in `held_`
  bool tried_header_ = false;
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  int count_ = 0;

  // Offsets in all that was pushed.
  size_t taken_ = 0;
  size_t held_end_ = 0;
  size_t kept_ = 0;                    // how far KeepText has come
  std::deque<ByteRange> text_ranges_;  // the ranges that became text, from `kept_` on

  std::string text_;
  std::vector<ToolCallPart> calls_;
};

}  // namespace bitsift::text
