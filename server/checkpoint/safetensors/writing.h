// Atomic, durable writes: after a crash, a file is either complete or as it was.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/system/mapped_file.h"
#include "server/checkpoint/safetensors/tensor_files.h"

namespace bitsift::checkpoint {

absl::Status WriteWhole(const std::filesystem::path& path, std::string_view contents);

absl::Status WriteSafetensors(const std::filesystem::path& path, const StoredTensors& tensors,
                              const std::map<std::string, std::string>& metadata = {});

// As WriteSafetensors, with a checksum: one more tensor, kSealTensor, ends the file and is the
// SHA-256 of every byte before it.
inline constexpr const char* kSealTensor = "sha256";
absl::Status WriteSealedSafetensors(const std::filesystem::path& path,
                                    const StoredTensors& tensors);

// Whether a file is as WriteSealedSafetensors wrote it.
bool HasIntactSeal(const MappedFile& file);

// Renames a file or folder, and waits until its new name is on the disk.
absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace bitsift::checkpoint
