#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift {

// The config.json of the model in a GGUF file. A key of its architecture that we do not follow is
// UNIMPLEMENTED, unless its value changes nothing.
absl::StatusOr<Json> ReadGgufConfig(const std::filesystem::path& path);

// What that would refuse, as far as the metadata shows it without the tensors.
absl::Status CheckGgufSettings(const GgufMetadata& metadata);

}  // namespace bitsift
