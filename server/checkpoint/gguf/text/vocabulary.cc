#include "server/checkpoint/gguf/text/vocabulary.h"

#include <algorithm>
#include <array>

#include "base/status.h"

namespace bitsift::checkpoint {
namespace {

// The tokens that end a reply, which llama.cpp calls end-of-generation (EOG) tokens. A GGUF file
// names only some, and often gives them the wrong type, so llama.cpp knows the others by their
// text, and files count on that.
constexpr auto kEogTokens = std::to_array<std::string_view>({
    // The end of a text.
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<\uFF5Cend\u2581of\u2581sentence\uFF5C>",
    // The end of a turn.
    "<|eot_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
    "<|return|>",
    "<|flush|>",
    // The end of a message that calls a tool.
    "<|eom_id|>",
    "<|call|>",
    "<|calls|>",
    "<|tool_response>",
    // The end of a file, in models of code: padding, or the start of another repository or file.
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
    "<|plamo:file_separator|>",
});

// In the Harmony format and its like, <|end|> only separates the messages of one reply.
bool EndSeparatesMessages(const GgufVocabulary& vocabulary) {
  const auto has = [&](std::string_view text) {
    return std::ranges::find(vocabulary.tokens, text) != vocabulary.tokens.end();
  };
  return (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
}

// The ids of the EOG tokens, ascending. `named` are those that the file's keys give such a role.
std::vector<int64_t> FindEogIds(const GgufVocabulary& vocabulary, std::vector<int64_t> named,
                                std::string_view chat_template) {
  std::vector<int64_t> ids = std::move(named);
  for (int64_t id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string_view token = vocabulary.tokens[id];
    // In Gemma's and Qwen's vocabularies </s> is the HTML tag, at which llama.cpp wrongly stops.
    const bool is_html = token == "</s>" && vocabulary.types[id] != GgufVocabulary::kControl &&
                         chat_template.find(token) == std::string_view::npos;
    if (!is_html && std::ranges::find(kEogTokens, token) != kEogTokens.end()) ids.push_back(id);
  }
  if (EndSeparatesMessages(vocabulary)) {
    std::erase_if(ids, [&](int64_t id) { return vocabulary.tokens[id] == "<|end|>"; });
  }
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

absl::StatusOr<std::optional<int64_t>> ReadRoleId(const GgufMetadata& metadata, const char* role,
                                                  int64_t size) {
  const std::string key = absl::StrFormat("tokenizer.ggml.%s_token_id", role);
  ASSIGN_OR_RETURN(const int64_t id, metadata.Get<int64_t>(key, -1));
  // Some converters write -1, as an unsigned number, for a role that no token has.
  if (id == -1 || id == UINT32_MAX) return std::nullopt;
  if (id < 0 || id >= size) return Invalid("\"%s\" must be below %d, but is %d", key, size, id);
  return id;
}

// Typed "normal", a tag would be spelled out in a prompt and printed in a reply. But some files
// give a role to plain text, such as a comma, which must stay text.
void MakeControlIfTag(int64_t id, GgufVocabulary& vocabulary) {
  const std::string_view token = vocabulary.tokens[id];
  int64_t& type = vocabulary.types[id];
  const bool is_tag = token.size() > 2 && token.find_first_of("<[") <= 1;
  if (is_tag && type != GgufVocabulary::kUnknown && type != GgufVocabulary::kByte) {
    type = GgufVocabulary::kControl;
  }
}

}  // namespace

absl::StatusOr<GgufVocabulary> GgufVocabulary::Read(const GgufMetadata& metadata) {
  GgufVocabulary vocabulary;
  ASSIGN_OR_RETURN(vocabulary.tokens, metadata.GetArray<std::string_view>("tokenizer.ggml.tokens"));
  const int64_t size = std::ssize(vocabulary.tokens);
  if (size == 0) return Invalid("the key \"tokenizer.ggml.tokens\" is missing or empty");
  ASSIGN_OR_RETURN(vocabulary.types, metadata.GetArray<int64_t>("tokenizer.ggml.token_type"));
  if (vocabulary.types.empty()) vocabulary.types.assign(size, kNormal);
  if (std::ssize(vocabulary.types) != size) {
    return Invalid("expected the types of %d tokens, got %d", size, vocabulary.types.size());
  }

  // SentencePiece's usual ids, which old files leave out.
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("tokenizer.ggml.model"));
  if (model == "llama" && size > 2) {
    vocabulary.unknown = 0;
    vocabulary.bos = 1;
    vocabulary.eos = 2;
  }
  for (const auto& [role, id] : {std::pair{"bos", &vocabulary.bos},
                                 {"eos", &vocabulary.eos},
                                 {"unknown", &vocabulary.unknown},
                                 {"padding", &vocabulary.padding}}) {
    ASSIGN_OR_RETURN(const std::optional<int64_t> given, ReadRoleId(metadata, role, size));
    if (given) *id = given;
  }

  std::vector<int64_t> named;
  if (vocabulary.eos) named.push_back(*vocabulary.eos);
  for (const char* role : {"eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
    ASSIGN_OR_RETURN(const std::optional<int64_t> given, ReadRoleId(metadata, role, size));
    if (given) named.push_back(*given);
  }
  ASSIGN_OR_RETURN(const auto chat_template,
                   metadata.Get<std::string_view>("tokenizer.chat_template", ""));
  vocabulary.eog_ids = FindEogIds(vocabulary, std::move(named), chat_template);
  for (const int64_t id : vocabulary.eog_ids) MakeControlIfTag(id, vocabulary);
  if (vocabulary.bos) MakeControlIfTag(*vocabulary.bos, vocabulary);
  return vocabulary;
}

void AppendJsonString(std::string_view text, std::string& json) {
  json += '"';
  for (const char byte : text) {
    if (byte == '"' || byte == '\\' || static_cast<uint8_t>(byte) < ' ') {
      absl::StrAppendFormat(&json, "\\u%04x", static_cast<int>(byte));
    } else {
      json += byte;
    }
  }
  json += '"';
}

}  // namespace bitsift::checkpoint
