// From a GGUF file's settings to a config.json.
#pragma once

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/gguf/architectures/settings.h"

namespace bitsift::checkpoint {

// Given a file with no tensors, it checks only the keys.
absl::StatusOr<Json> MakeGgufConfig(GgufSettings& settings);

}  // namespace bitsift::checkpoint
