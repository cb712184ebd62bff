// The file of `loadtest --prompts`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace bitsift {

// Exactly one of `text` and `messages` is not empty. All strings are UTF-8.
struct Prompt {
  struct Message {
    std::string role;
    std::string content;

    bool operator==(const Message&) const = default;
  };

  std::string text;
  std::vector<Message> messages;
  std::optional<int32_t> max_tokens;  // at least 1

  bool operator==(const Prompt&) const = default;
};

// Reads a prompt from each line that is not blank. If any line begins as JSON does, each must be an
// object with one of "prompt", "text" and "messages", and perhaps "max_tokens". Gives at least one
// prompt, or INVALID_ARGUMENT with the line and the cause.
absl::StatusOr<std::vector<Prompt>> ParsePrompts(std::string_view bytes);

}  // namespace bitsift
