// A model's configuration and weights, in the same terms whatever its files are. `model` is a
// folder or a GGUF file.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/common/contents.h"

namespace bitsift::checkpoint {

// The model's config.json.
absl::StatusOr<Json> ReadCheckpointConfig(const std::filesystem::path& model);

// Fails if the model's quantization settings name a layout that we cannot read. Needs no weights.
absl::Status CheckCheckpointFormat(const std::filesystem::path& model, const Json& config);

// Whether the model is a GGUF file, or has quantization settings.
bool MayBeQuantized(const std::filesystem::path& model);

// Reads only headers, and checks that each weight's tensors agree with one another. The tensors of
// a folder that are `unwanted` are left out unchecked, so they may be in any format.
absl::StatusOr<Checkpoint> OpenCheckpoint(
    const std::filesystem::path& model,
    const std::function<bool(const std::string& tensor)>& unwanted = nullptr);

// The same for the model's MTP head. In a folder, only `unwanted` tells its tensors from the rest.
absl::StatusOr<Checkpoint> OpenMtpCheckpoint(
    const std::filesystem::path& model,
    const std::function<bool(const std::string& tensor)>& unwanted);

}  // namespace bitsift::checkpoint
