// What a load test asks for.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "bitsift/v1/inference.pb.h"
#include "clients/cpp/loadtest/conversation.h"
#include "server/records/records.h"

namespace bitsift {

// Gives the next conversation to start. Each request has the fields of the workload's `settings`.
using Workload = std::function<Conversation()>;

// Each prompt is new random token ids, so it has exactly its length, needs no tokenizer, and shares
// no prefix with another. Replies have all of their `max_tokens`.
Workload RandomTokenWorkload(v1::GenerateRequest settings, int prompt_tokens, int vocabulary,
                             uint64_t seed);

struct RandomChatShape {
  int turns = 1;
  int words = 0;         // in each of the user's messages
  int system_words = 0;  // in a system message, which all chats share
  bool raw = false;      // a text to continue, and no chat
};

// For when token ids will not do. The words are so common that most tokenizers have one token for
// each. Replies have all of their `max_tokens`.
Workload RandomWordWorkload(v1::GenerateRequest settings, RandomChatShape shape, uint64_t seed);

struct FileUse {
  // A text is a user's message, and a prompt that is both a text and a chat goes as the chat.
  bool as_chat = false;
  int turns = 0;  // the most of each chat to replay; 0 sends a chat whole, in one request
};

// The prompts in turn, over and over.
Workload FileWorkload(v1::GenerateRequest settings, std::vector<records::Record> prompts,
                      FileUse use);

}  // namespace bitsift
