// The safetensors files of a model folder.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/system/mapped_file.h"
#include "server/checkpoint/safetensors/safetensors.h"

namespace bitsift::checkpoint {

struct TensorFiles {
  // Maps model.safetensors, or else the shards that model.safetensors.index.json names, or else
  // the folder's only such file. Reads only their headers. A missing file is NOT_FOUND, and a
  // cut-off one is DATA_LOSS.
  static absl::StatusOr<TensorFiles> Open(const std::filesystem::path& folder);

  std::vector<MappedFile> files;
  StoredTensors tensors;  // point into the files
};

}  // namespace bitsift::checkpoint
