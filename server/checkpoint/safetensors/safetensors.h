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

namespace bitsift {

struct StoredTensor {
  std::string dtype;  // As the format spells it, such as "BF16".
  std::vector<int64_t> shape;
  // Row-major, and exactly as long as the type and shape require. It may have any alignment.
  std::span<const std::byte> data;
};

// The tensors of a whole file, by name. Their data points into `file`.
absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(
    std::span<const std::byte> file);

// The string `key` of the header's "__metadata__", or "" if there is none.
absl::StatusOr<std::string> ParseSafetensorsMetadata(std::span<const std::byte> file,
                                                     const std::string& key);

}  // namespace bitsift
