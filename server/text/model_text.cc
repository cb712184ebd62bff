#include "server/text/model_text.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/text/chat_template.h"
#include "server/text/tokenizer_config.h"
#include "server/text/utf8.h"

namespace bitsift {
namespace {

absl::Status CannotChat(const std::string& reason) {
  return absl::FailedPreconditionError(reason + "; send `prompt` instead of `chat`");
}

absl::StatusOr<std::shared_ptr<const ChatTemplate>> ParseTemplate(const TokenizerConfig& config,
                                                                  const Tokenizer& tokenizer) {
  if (!config.chat_template) return CannotChat("this model has no chat template");
  if (absl::StripAsciiWhitespace(*config.chat_template).empty()) {
    return CannotChat("this model's chat template is empty");
  }
  for (const std::string& token : config.added_tokens) {
    // transformers would add it, so spelling it out would give the model other ids than it knows.
    if (!tokenizer.FindToken(token) &&
        FindText(*config.chat_template, token) != std::string::npos) {
      return CannotChat(absl::StrFormat(
          "this model's chat template uses \"%.60s\", which tokenizer.json lacks", token));
    }
  }
  absl::StatusOr<ChatTemplate> parsed =
      ChatTemplate::Parse(*config.chat_template, config.special_tokens);
  if (!parsed.ok()) {
    return CannotChat(absl::StrFormat("this model's chat template cannot be read (%s)",
                                      parsed.status().message()));
  }
  return std::make_shared<const ChatTemplate>(*std::move(parsed));
}

}  // namespace

absl::StatusOr<ModelText> ModelText::Load(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const TextDocuments documents, TextDocuments::Read(folder));
  return Parse(documents);
}

absl::StatusOr<ModelText> ModelText::Parse(const TextDocuments& documents) {
  ASSIGN_OR_RETURN(Tokenizer tokenizer, Tokenizer::Parse(documents));
  ASSIGN_OR_RETURN(const TokenizerConfig config, ReadTokenizerConfig(documents));
  ModelText text(std::move(tokenizer));
  ASSIGN_OR_RETURN(text.defaults_, ReadGenerationDefaults(documents));

  if (const auto eos = config.special_tokens.find("eos_token");
      eos != config.special_tokens.end()) {
    std::vector<int32_t>& ids = text.defaults_.eos_ids;
    const std::optional<int32_t> id = text.tokenizer_.FindToken(eos->second);
    if (id && !std::ranges::binary_search(ids, *id)) {
      ids.insert(std::ranges::lower_bound(ids, *id), *id);
    }
  }

  text.chat_template_ = ParseTemplate(config, text.tokenizer_);
  std::string markup = config.chat_template.value_or("");
  for (const auto& [name, token] : config.special_tokens) markup += token;
  text.template_tags_ = text.tokenizer_.FindTags(markup);
  return text;
}

absl::StatusOr<std::vector<int32_t>> ModelText::EncodeChat(
    std::span<const ChatMessage> messages) const {
  RETURN_IF_ERROR(chat_status());
  const absl::StatusOr<MarkedText> prompt = (*chat_template_)->Render(messages);
  if (absl::IsUnimplemented(prompt.status())) {
    return CannotChat(std::string(prompt.status().message()));
  }
  RETURN_IF_ERROR(prompt.status());
  return tokenizer_.EncodeMarked(*prompt, template_tags_);
}

}  // namespace bitsift
