#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/tokenizer/pipeline.h"
#include "server/text/tokenizer/string_list.h"
#include "server/text/tokenizer/vocabulary.h"

namespace bitsift {

// The contents of a tokenizer.json.
struct TokenizerFile {
  Pipeline pipeline;
  Vocabulary vocabulary;
  StringList merges;  // The left and then the right token of each.
};

absl::StatusOr<TokenizerFile> ParseTokenizerFile(std::string_view json);

}  // namespace bitsift
