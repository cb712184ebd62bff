#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace bitsift {

// What came of a streamed reply, and when, whichever API carried it.
struct TimedReply {
  struct Piece {
    double time = 0;  // in seconds
    int64_t tokens = 0;

    bool operator==(const Piece&) const = default;
  };

  bool operator==(const TimedReply&) const = default;

  std::vector<Piece> pieces;
  std::string text;  // without reasoning and tool calls
  bool finished = false;
  bool guessed_tokens = false;  // the server gave no usage, so each piece counts as one token
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t accepted_draft_tokens = 0;
};

}  // namespace bitsift
