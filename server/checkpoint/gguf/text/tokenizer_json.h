#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"
#include "server/checkpoint/gguf/text/vocabulary.h"

namespace bitsift {

// The tokenizer.json of a GGUF file's byte-level BPE or SentencePiece tokenizer. Another kind, or a
// pre-tokenizer that we do not know, is UNIMPLEMENTED.
absl::StatusOr<std::string> MakeTokenizerJson(const GgufMetadata& metadata,
                                              const GgufVocabulary& vocabulary);

}  // namespace bitsift
