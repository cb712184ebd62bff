// The settings that OpenAI's requests and Triton's sampling_parameters share, by vLLM's names.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json_fields.h"
#include "server/engine/engine.h"

namespace bitsift {

// For one call, over all its prompts.
inline constexpr int kMaxChoices = 128;

// A reply that is not streamed is held whole, and a log-probability takes much room as JSON.
inline constexpr size_t kMaxHeldLogprobs = size_t{1} << 19;

// What both APIs give a prompt that is not a chat.
inline constexpr int64_t kDefaultCompletionTokens = 16;

// Reads all but the input, and which log-probabilities are wanted. `request.max_tokens` is the
// default. Returns how many choices there are to be for each prompt.
int ReadSettings(const JsonFields& fields, Request& request);

// Adds a reply for each choice. Choice i has the request's seed plus i.
absl::Status SubmitChoices(Engine& engine, Request request, int choices,
                           std::vector<Reply>& replies);

// With the alternatives, and those of the prompt.
size_t CountLogprobs(const Output& output);
absl::Status CheckHeldLogprobs(size_t count);

// As both APIs spell it.
const char* NameOf(FinishReason reason);

}  // namespace bitsift
