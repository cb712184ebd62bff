// Checkpoints that other tools quantized and saved as safetensors.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "base/json.h"
#include "server/checkpoint/common/contents.h"

namespace bitsift::checkpoint {

// Refuses a method or a setting that we cannot run. Needs no weights.
absl::Status CheckQuantization(const std::filesystem::path& folder, const Json& config);

// Takes the tensors of quantized modules out of `tensors`, and adds their weights and any notes
// to `checkpoint`. Does nothing for a model that is not quantized.
absl::Status ImportQuantized(const std::filesystem::path& folder, const Json& config,
                             StoredTensors& tensors, Checkpoint& checkpoint);

}  // namespace bitsift::checkpoint
