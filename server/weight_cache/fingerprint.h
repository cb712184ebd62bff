// What tells one model from another, and from its own earlier versions, without reading weights.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace bitsift::weight_cache {

// One spelling for a model's folder or GGUF file, which need not exist. A file that is a link keeps
// its own name, so that a GGUF file in the hub cache stays within its snapshot.
std::filesystem::path CanonicalModelPath(const std::filesystem::path& model);

// A digest that changes with this program's code, the model's configuration and its weight files.
// It may wait up to two seconds for files that have just been written.
absl::StatusOr<std::string> FingerprintOf(const std::filesystem::path& model);

// The SHA-256 of `text`, in hexadecimal.
std::string DigestOfText(const std::string& text);

}  // namespace bitsift::weight_cache
