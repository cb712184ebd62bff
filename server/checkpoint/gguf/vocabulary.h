#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift {

// The tokens of a GGUF file, by id. They point into the file.
struct GgufVocabulary {
  // The format's numbers. Tokens of another kind, such as 5 for padding, have no text.
  enum Kind : int64_t { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kByte = 6 };

  static absl::StatusOr<GgufVocabulary> Read(const GgufMetadata& metadata);

  std::vector<std::string_view> tokens;
  std::vector<int64_t> kinds;
  // The ids that the file gives a role. The last two end a turn and a message.
  std::optional<int64_t> bos, eos, unknown, padding, eot, eom;
};

// Appends `text` as a JSON string. The documents are written as text, since as JSON nodes a large
// vocabulary would take ten times its size.
void AppendJsonString(std::string_view text, std::string& json);

}  // namespace bitsift
