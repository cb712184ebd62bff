#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift {

// The files that would describe the model's text in a folder, by their paths there: tokenizer.json,
// tokenizer_config.json, generation_config.json and the chat templates. None if it has no
// tokenizer.
absl::StatusOr<std::map<std::string, std::string>> ReadGgufTextFiles(
    const std::filesystem::path& path);

// What that would refuse.
absl::Status CheckGgufText(const GgufMetadata& metadata);

}  // namespace bitsift
