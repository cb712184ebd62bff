#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "base/json.h"

namespace bitsift {

// The config.json of the model in a GGUF file. A key of its architecture that we do not follow is
// UNIMPLEMENTED, unless its value changes nothing.
absl::StatusOr<Json> ReadGgufConfig(const std::filesystem::path& path);

}  // namespace bitsift
