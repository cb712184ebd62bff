#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift::checkpoint {

// The tokens of a GGUF file, by id. They point into the file.
struct GgufVocabulary {
  // The values of "tokenizer.ggml.token_type". Tokens of another type, such as 5 for unused, have
  // no text.
  enum TokenType : int64_t { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kByte = 6 };

  static absl::StatusOr<GgufVocabulary> Read(const GgufMetadata& metadata);

  std::vector<std::string_view> tokens;
  // As in the file, except that BOS and EOG tokens that look like tags become control tokens.
  std::vector<int64_t> types;
  std::optional<int64_t> bos, eos, unknown, padding;  // the ids that the file gives these roles
  std::vector<int64_t> eog_ids;                       // the tokens that end a reply, ascending
};

// Appends `text` as a JSON string. The documents are written as text, since as JSON nodes a large
// vocabulary would take ten times its size.
void AppendJsonString(std::string_view text, std::string& json);

}  // namespace bitsift::checkpoint
