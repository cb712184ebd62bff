#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/chat_message.h"
#include "server/text/jinja/template.h"
#include "server/text/marked_text.h"

namespace bitsift {

// A model's chat template, given the variables that transformers gives it. Thread-safe.
class ChatTemplate {
 public:
  static constexpr size_t kMaxMessages = 10'000;
  static constexpr size_t kMaxMessageBytes = size_t{16} << 20;  // Of all messages together.

  // `special_tokens` maps names such as "eos_token" to their text.
  static absl::StatusOr<ChatTemplate> Parse(std::string_view source,
                                            std::map<std::string, std::string> special_tokens);

  // The prompt for the assistant's next turn, with all that came from a message marked.
  absl::StatusOr<MarkedText> Render(std::span<const ChatMessage> messages) const;

 private:
  ChatTemplate(jinja::Template parsed, std::map<std::string, std::string> special_tokens)
      : template_(std::move(parsed)), special_tokens_(std::move(special_tokens)) {}

  jinja::Template template_;
  std::map<std::string, std::string> special_tokens_;
};

}  // namespace bitsift
