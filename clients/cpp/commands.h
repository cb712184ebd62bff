// The commands that talk to a server.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace bitsift {

inline constexpr const char* kDefaultGrpcAddress = "127.0.0.1:50051";

// Whom to ask, and how. All but `server` and `system` are the fields of v1::GenerateRequest.
struct ReplyFlags {
  std::string server = kDefaultGrpcAddress;
  std::string model;
  std::optional<std::string> system;  // opens the conversation
  std::optional<int32_t> max_tokens;
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int32_t> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  bool ignore_eos = false;
  std::optional<int32_t> weight_bits;
};

struct GenerateFlags {
  ReplyFlags reply;
  std::string prompt;
  bool raw = false;  // otherwise the prompt is a user's message, if the model has a chat template
  bool logprobs = false;
  bool json = false;
};

// Streams one reply to standard output.
absl::Status RunGenerate(const GenerateFlags& flags);

// Holds a conversation, a line of standard input a turn.
absl::Status RunChat(const ReplyFlags& flags);

}  // namespace bitsift
