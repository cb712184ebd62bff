#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "server/checkpoint/checkpoint.h"

namespace bitsift {

// The tensors of a GGUF model under Hugging Face's names, with the converter's changes undone.
absl::StatusOr<Checkpoint> OpenGgufCheckpoint(const std::filesystem::path& path);

}  // namespace bitsift
