// The GGUF container, little-endian: "GGUF", a version, two counts, the metadata, a description of
// each tensor, and then the tensors' data, each padded to the file's alignment.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"
#include "server/checkpoint/gguf/types/blocks.h"

namespace bitsift::checkpoint {

inline constexpr std::string_view kGgufMagic = "GGUF";

struct GgufTensor {
  std::string_view name;
  const GgmlType* type = nullptr;
  std::vector<int64_t> shape;  // slowest first, which is the reverse of the file's order
  int64_t offset = 0;          // from the start of the file
  int64_t bytes = 0;
};

struct GgufHeader {
  GgufMetadata metadata;
  std::vector<GgufTensor> tensors;  // in the order of their data, which does not overlap
};

// Reads the header from the start of a file, and the result points into `start`. The tensors' data
// need not be there. A header that is cut off is DATA_LOSS, and a tensor's type that we cannot run
// is UNIMPLEMENTED.
absl::StatusOr<GgufHeader> ParseGgufHeader(std::string_view start);

}  // namespace bitsift::checkpoint
