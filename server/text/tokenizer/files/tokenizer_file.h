#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/tokenizer/bpe/string_list.h"
#include "server/text/tokenizer/bpe/vocabulary.h"
#include "server/text/tokenizer/files/pipeline.h"

namespace bitsift {

// The contents of a tokenizer.json.
struct TokenizerFile {
  Pipeline pipeline;
  Vocabulary vocabulary;
  StringList merges;  // The left and then the right token of each.
};

absl::StatusOr<TokenizerFile> ParseTokenizerFile(std::string_view json);

}  // namespace bitsift
