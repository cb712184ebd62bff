// Writing files so that, after a crash, each is either whole or as it was.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/status.h"
#include "server/checkpoint/tensor_files.h"

namespace bitsift {

absl::Status WriteWhole(const std::filesystem::path& path, std::string_view contents);

absl::Status WriteSafetensors(const std::filesystem::path& path, const StoredTensors& tensors);

// Renames a file or folder, and waits until its new name is on the disk.
absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace bitsift
