// GPT-2's own tokenizer files, which are all that some older models have.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/text/common/text_documents.h"

namespace bitsift {

// The tokenizer.json that `transformers` makes of vocab.json, merges.txt and any added tokens.
// Those do not say how text is cut into words, so the other documents must show that it is done in
// GPT-2's way.
absl::StatusOr<std::string> ConvertGpt2Files(const TextDocuments& documents);

}  // namespace bitsift
