// What the names of GGUF files say: which files make one model, and how the model is quantized.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace bitsift::checkpoint {

// Whether a model's path is a GGUF file, and not a folder. A file without the extension .gguf must
// start with GGUF's magic number.
bool IsGgufPath(const std::filesystem::path& path);

// The name STEM-00002-of-00003.gguf, of one shard of a split model.
struct GgufShardName {
  static std::optional<GgufShardName> Parse(std::string_view name);

  // The names of all the shards, in order.
  std::vector<std::string> AllNames() const;

  std::string stem;
  int count = 0;
};

// The models among the files of a folder or a repository, by their paths in it.
class GgufChoices {
 public:
  // Leaves out files that are no language model, such as a multimodal projector (mmproj).
  explicit GgufChoices(const std::vector<std::string>& files);

  // Each model's file, or its first shard.
  const std::vector<std::string>& models() const { return models_; }

  // The files of the one model that `tag` picks, ignoring case. A tag is the model's name, or a
  // part of the name such as Q4_K_M. An error lists the choices.
  absl::StatusOr<std::vector<std::string>> Pick(std::string_view tag) const;

  // A tag for each model, with commas between them.
  std::string Describe() const;

 private:
  std::vector<std::string> Matches(std::string_view tag) const;

  std::vector<std::string> models_;
};

}  // namespace bitsift::checkpoint
