#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/chat/chat.h"
#include "server/text/common/text_documents.h"
#include "server/text/generation_defaults.h"
#include "server/text/tokenizer/tokenizer.h"

namespace bitsift::text {

class ChatTemplate;
struct ToolNotation;

// A model's tokenizer, chat template and generation defaults. Copies are cheap, and all methods are
// thread-safe.
class ModelText {
 public:
  // Needs only a tokenizer. A chat template that is missing or cannot be parsed fails only
  // EncodeChat. Keeps no reference to the documents.
  static absl::StatusOr<ModelText> Parse(const TextDocuments& documents);
  static absl::StatusOr<ModelText> Load(const std::filesystem::path& folder);

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // `eos_ids` includes the tokenizer's `eos_token`, and the token with which the chat template ends
  // the assistant's turn.
  const GenerationDefaults& defaults() const { return defaults_; }

  // OK if the model can chat, or else the FAILED_PRECONDITION that EncodeChat returns.
  const absl::Status& chat_status() const { return chat_template_.status(); }

  // Renders and tokenizes a chat, as apply_chat_template does, except that no text of the chat
  // becomes a control token. A chat that is malformed, too long, or refused by the template is
  // INVALID_ARGUMENT. Tools that the template would leave out are FAILED_PRECONDITION.
  absl::StatusOr<std::vector<int32_t>> EncodeChat(const Chat& chat,
                                                  bool add_generation_prompt = true) const;

  // The model's tool-call format, or null if it is unknown; and the ids of that format's opening
  // and closing tags, where those are single tokens.
  const ToolNotation* tool_notation() const { return tool_notation_; }
  std::span<const int32_t> tool_tags() const { return tool_tags_; }

 private:
  using Template = absl::StatusOr<std::shared_ptr<const ChatTemplate>>;

  explicit ModelText(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // The control token that the template writes after a reply. Some models omit it from
  // `eos_token_id`, as with Gemma's <end_of_turn> and Phi-3's <|end|>.
  std::optional<int32_t> FindEndOfTurn() const;

  Tokenizer tokenizer_;
  GenerationDefaults defaults_;
  Template chat_template_;
  Template tool_template_;  // For a chat with tools: "tool_use", or else the default.
  // The added tokens that the templates write, sorted. They are control tokens even if
  // tokenizer.json does not call them special, as DeepSeek's does not for its turn markers.
  std::vector<int32_t> template_tags_;
  const ToolNotation* tool_notation_ = nullptr;
  std::vector<int32_t> tool_tags_;
};

}  // namespace bitsift::text
