// A model's configuration and weights, in the same terms whatever its files are. `model` is a
// folder or a GGUF file.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/system/mapped_file.h"
#include "server/checkpoint/common/stored_weight.h"

namespace bitsift {

// The model's config.json. Fails if it shows that the weights are in a layout that we cannot read.
absl::StatusOr<Json> ReadCheckpointConfig(const std::filesystem::path& model);

// Whether the model is a GGUF file, or has quantization settings.
bool MayBeQuantized(const std::filesystem::path& model);

// Threads may share it. The weights' data lives as long as it does, also across a move.
struct Checkpoint {
  // Reads only headers, and checks that each weight's tensors agree with one another.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& model);

  // Drops the pages under a weight's data from resident memory. They stay readable.
  void Evict(const StoredWeight& weight) const;

  std::vector<MappedFile> files;
  StoredWeights weights;
  std::vector<std::string> notes;  // for the log, a line each: what is stored and goes unused
};

}  // namespace bitsift
