#pragma once

#include <string>
#include <utility>
#include <vector>

#include "bitsift/v1/inference.pb.h"
#include "server/text/chat/chat.h"

namespace bitsift {

// The requests of one user: a lone one, or the turns of a chat.
class Conversation {
 public:
  explicit Conversation(v1::GenerateRequest request) : request_(std::move(request)) {}

  // Replays `script` for at most `turns` requests, each with the fields of `settings`. A turn is
  // the messages up to the script's next reply.
  static Conversation Replay(v1::GenerateRequest settings, text::Chat script, int turns);

  // One request, with all of the chat.
  static Conversation Whole(v1::GenerateRequest settings, const text::Chat& chat);

  const v1::GenerateRequest& request() const { return request_; }

  // Moves on to the next turn, or returns false if there is none. The server's `reply` takes the
  // place of the script's, so that the server's cache holds all but the new messages. A scripted
  // reply stays only if the results of its tool calls follow it.
  bool Advance(const std::string& reply);

 private:
  // Appends the script's next messages for as long as they are replies, or as long as they are not.
  void AppendRun(bool of_replies);

  v1::GenerateRequest request_;
  std::vector<text::ChatMessage> script_;
  size_t next_ = 0;
  int turns_left_ = 0;
};

}  // namespace bitsift
