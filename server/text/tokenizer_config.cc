#include "server/text/tokenizer_config.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"

namespace bitsift {
namespace {

// Each is a string, or an object whose "content" is. Those already known stay as they are.
absl::Status AddSpecialTokens(const Json& file, TokenizerConfig& config) {
  for (const char* name : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                           "cls_token", "mask_token"}) {
    const Json* token = FindMember(file, name);
    if (token == nullptr) continue;
    const Json* content = token->is_object() ? FindMember(*token, "content") : token;
    if (content == nullptr || !content->is_string()) {
      return Invalid("\"%s\" must be a string or an object with \"content\", got %.60s", name,
                     token->dump());
    }
    config.special_tokens.try_emplace(name, content->get<std::string>());
  }
  return absl::OkStatus();
}

absl::Status AddAddedTokens(const Json& file, TokenizerConfig& config) {
  const Json* tokens = FindMember(file, "added_tokens_decoder");
  if (tokens == nullptr) return absl::OkStatus();
  for (const Json& token : *tokens) {
    absl::StatusOr<std::string> content = GetMember<std::string>(token, "content");
    RETURN_IF_ERROR(WithContext(content.status(), "added_tokens_decoder"));
    config.added_tokens.push_back(*std::move(content));
  }
  return absl::OkStatus();
}

// "chat_template" is a string, or a list of named templates of which "default" is for plain chat.
std::optional<std::string> FindChatTemplate(const Json& file) {
  const Json* found = FindMember(file, "chat_template");
  if (found == nullptr) return std::nullopt;
  if (found->is_string()) return found->get<std::string>();
  for (const Json& entry : *found) {
    const absl::StatusOr<std::string> source = GetMember<std::string>(entry, "template");
    if (source.ok() && GetMember<std::string>(entry, "name").value_or("") == "default") {
      return *source;
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<TokenizerConfig> ReadTokenizerConfig(const TextDocuments& documents) {
  TokenizerConfig config;
  if (const std::string* source = documents.Find("chat_template.jinja")) {
    // An editor's byte order mark would otherwise start every prompt.
    constexpr std::string_view kByteOrderMark = "\uFEFF";
    config.chat_template =
        source->substr(source->starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  }
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    const absl::StatusOr<Json> file = documents.ParseJson(name);
    if (absl::IsNotFound(file.status())) continue;
    RETURN_IF_ERROR(file.status());
    RETURN_IF_ERROR(WithContext(AddSpecialTokens(*file, config), documents.Describe(name)));
    RETURN_IF_ERROR(WithContext(AddAddedTokens(*file, config), documents.Describe(name)));
    if (!config.chat_template) config.chat_template = FindChatTemplate(*file);
  }
  return config;
}

}  // namespace bitsift
