// The safetensors format: a little-endian 64-bit length, a JSON header of that length, and then
// the tensors' data, back to back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/common/contents.h"

namespace bitsift::checkpoint {

// The tensors of a whole file, by name. Their data points into `file`.
absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(
    std::span<const std::byte> file);

// The string `key` of the header's "__metadata__", or "" if there is none.
absl::StatusOr<std::string> ParseSafetensorsMetadata(std::span<const std::byte> file,
                                                     const std::string& key);

}  // namespace bitsift::checkpoint
