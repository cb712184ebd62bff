#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"
#include "server/checkpoint/gguf/text/vocabulary.h"

namespace bitsift::checkpoint {

// The files that a Hugging Face folder would have for a GGUF model's tokenizer, by their paths
// there: tokenizer.json, tokenizer_config.json, generation_config.json and the chat templates.
// Empty if the model has no tokenizer.
absl::StatusOr<std::map<std::string, std::string>> ReadGgufTextFiles(
    const std::filesystem::path& path);

// Refuses what ReadGgufTextFiles would.
absl::Status CheckGgufText(const GgufMetadata& metadata);

// The tokenizer.json of a GGUF file's byte-level BPE or SentencePiece tokenizer. Another kind, or a
// pre-tokenizer that we do not know, is UNIMPLEMENTED.
absl::StatusOr<std::string> MakeTokenizerJson(const GgufMetadata& metadata,
                                              const GgufVocabulary& vocabulary);

}  // namespace bitsift::checkpoint
