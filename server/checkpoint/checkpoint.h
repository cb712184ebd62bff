// The weights of a model folder, as they are stored.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/mapped_file.h"
#include "server/checkpoint/safetensors.h"

namespace bitsift {

// Immutable, so threads may share it. Tensors' data lives as long as it does, also across a move.
class Checkpoint {
 public:
  // Maps model.safetensors, or else the shards that model.safetensors.index.json names. Reads only
  // their headers. A missing file is NOT_FOUND, and a cut-off one is DATA_LOSS.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

  // Drops the pages under part of a tensor's data from resident memory. They stay readable.
  // Memory that is not this checkpoint's is left alone.
  void Evict(std::span<const std::byte> data) const;

 private:
  Checkpoint() = default;

  absl::Status AddFile(const std::filesystem::path& path);
  absl::Status AddShards(const std::filesystem::path& index_path);

  std::vector<MappedFile> files_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace bitsift
