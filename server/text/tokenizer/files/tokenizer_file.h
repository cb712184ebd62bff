#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/common/text_documents.h"
#include "server/text/tokenizer/bpe/vocabulary.h"
#include "server/text/tokenizer/files/pipeline.h"

namespace bitsift::text {

// The contents of a tokenizer.json.
struct TokenizerFile {
  TokenizerPipeline pipeline;
  BpeVocabulary vocabulary;
  StringList merges;  // The left and then the right token of each merge.
};

absl::StatusOr<TokenizerFile> ParseTokenizerFile(std::string_view json);

// The tokenizer.json that `transformers` makes of vocab.json, merges.txt and any added tokens.
// Those files name no pre-tokenizer, so the other documents must show that it is GPT-2's.
absl::StatusOr<std::string> ConvertGpt2Files(const TextDocuments& documents);

// The tokenizer.json that equals Kimi's tiktoken.model, which `documents` must have, with the added
// tokens of its tokenizer_config.json.
absl::StatusOr<std::string> ConvertTiktokenFile(const TextDocuments& documents);

}  // namespace bitsift::text
