// A model's configuration and weights, in the same terms whatever its files are. `model` is a
// folder or a GGUF file.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/common/contents.h"

namespace bitsift::checkpoint {

// The model's config.json. Fails if the quantization settings name a layout that we cannot read.
absl::StatusOr<Json> ReadCheckpointConfig(const std::filesystem::path& model);

// Whether the model is a GGUF file, or has quantization settings.
bool MayBeQuantized(const std::filesystem::path& model);

// Reads only headers, and checks that each weight's tensors agree with one another.
absl::StatusOr<Checkpoint> OpenCheckpoint(const std::filesystem::path& model);

}  // namespace bitsift::checkpoint
