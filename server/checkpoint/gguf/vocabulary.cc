#include "server/checkpoint/gguf/vocabulary.h"

#include "base/status.h"

namespace bitsift {

absl::StatusOr<GgufVocabulary> GgufVocabulary::Read(const GgufMetadata& metadata) {
  GgufVocabulary vocabulary;
  ASSIGN_OR_RETURN(vocabulary.tokens, metadata.GetArray<std::string_view>("tokenizer.ggml.tokens"));
  const int64_t size = std::ssize(vocabulary.tokens);
  if (size == 0) return Invalid("the key \"tokenizer.ggml.tokens\" is missing or empty");
  ASSIGN_OR_RETURN(vocabulary.kinds, metadata.GetArray<int64_t>("tokenizer.ggml.token_type"));
  if (vocabulary.kinds.empty()) vocabulary.kinds.assign(size, kNormal);
  if (std::ssize(vocabulary.kinds) != size) {
    return Invalid("expected the types of %d tokens, got %d", size, vocabulary.kinds.size());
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
                                 {"padding", &vocabulary.padding},
                                 {"eot", &vocabulary.eot},
                                 {"eom", &vocabulary.eom}}) {
    const std::string key = absl::StrFormat("tokenizer.ggml.%s_token_id", role);
    if (!metadata.Has(key)) continue;
    ASSIGN_OR_RETURN(const int64_t given, metadata.Get<int64_t>(key));
    // Some converters write -1, as an unsigned number, for a role that no token has.
    if (given == -1 || given == UINT32_MAX) continue;
    if (given < 0 || given >= size) {
      return Invalid("\"%s\" must be below %d, but is %d", key, size, given);
    }
    *id = given;
  }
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

}  // namespace bitsift
