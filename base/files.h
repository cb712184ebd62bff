#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace bitsift {

// The bytes of a file. Errors name the path; a missing file is NOT_FOUND.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

}  // namespace bitsift
