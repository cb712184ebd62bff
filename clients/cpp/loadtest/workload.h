// What a load test asks for.
#pragma once

#include <cstdint>
#include <vector>

#include "bitsift/v1/inference.pb.h"
#include "clients/cpp/loadtest/driver.h"
#include "server/records/records.h"

namespace bitsift {

// Copies of `settings` whose replies have all of its `max_tokens`. Each prompt is new random token
// ids, so it has exactly its length, needs no tokenizer, and shares no prefix with another.
Workload RandomWorkload(v1::GenerateRequest settings, int prompt_tokens, int vocabulary,
                        uint64_t seed);

// Copies of `settings` with the prompts in turn, over and over. With `as_chat`, a text is a user's
// message, and a prompt that is both a text and a chat goes as the chat.
Workload FileWorkload(v1::GenerateRequest settings, std::vector<records::Record> prompts,
                      bool as_chat);

}  // namespace bitsift
