// A model in GGUF files, and its view as a Hugging Face checkpoint: a config.json and named
// weights. text/text.h makes the tokenizer's files.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/system/mapped_file.h"
#include "server/checkpoint/common/contents.h"
#include "server/checkpoint/gguf/header.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift::checkpoint {

// Names, strings and data point into `files`, and stay where they are when a Gguf is moved.
struct Gguf {
  struct Tensor {
    const GgmlType* type = nullptr;
    std::vector<int64_t> shape;  // slowest first
    std::span<const std::byte> data;
  };

  // Maps a whole model, or all shards of a split one from the path of any. Reads only their
  // headers. A missing file is NOT_FOUND, and a cut-off one is DATA_LOSS.
  static absl::StatusOr<Gguf> Open(const std::filesystem::path& path);

  std::vector<MappedFile> files;
  GgufMetadata metadata;
  std::map<std::string_view, Tensor> tensors;
};

// The config.json of the model in a GGUF file. A key of its architecture that we do not apply is
// UNIMPLEMENTED, unless its value changes nothing.
absl::StatusOr<Json> ReadGgufConfig(const std::filesystem::path& path);

// Refuses what ReadGgufConfig would, as far as the metadata shows it without the tensors.
absl::Status CheckGgufSettings(const GgufMetadata& metadata);

// An MTP head is the first layer after the model's own.
enum class GgufPart { kModel, kMtpHead };

// The tensors of one part under Hugging Face's names, with the converter's changes undone.
absl::StatusOr<Checkpoint> OpenGgufCheckpoint(const std::filesystem::path& path,
                                              GgufPart part = GgufPart::kModel);

}  // namespace bitsift::checkpoint
