// The settings that OpenAI's requests and Triton's sampling_parameters share, by vLLM's names and
// llama.cpp's.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "base/json_fields.h"
#include "server/serving/calls/submission.h"

namespace bitsift {

// A reply that is not streamed is held whole, and a log-probability takes much room as JSON.
inline constexpr size_t kMaxHeldLogprobs = size_t{1} << 19;

// What both APIs give a prompt that is not a chat.
inline constexpr int64_t kDefaultCompletionTokens = 16;

// Reads all but the input, and which log-probabilities are wanted.
void ReadSettings(const JsonFields& fields, Submission& submission);

// With the alternatives, and those of the prompt.
size_t CountLogprobs(const Output& output);
absl::Status CheckHeldLogprobs(size_t count);

// As both APIs spell it.
const char* NameOf(FinishReason reason);

}  // namespace bitsift
