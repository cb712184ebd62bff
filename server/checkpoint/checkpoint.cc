#include "server/checkpoint/checkpoint.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/status.h"
#include "server/checkpoint/gguf/config.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/gguf/weights.h"
#include "server/checkpoint/importers/importers.h"
#include "server/checkpoint/model_files.h"
#include "server/checkpoint/tensor_files.h"

namespace bitsift {

absl::StatusOr<Json> ReadCheckpointConfig(const std::filesystem::path& model) {
  if (IsGgufPath(model)) return ReadGgufConfig(model);
  ASSIGN_OR_RETURN(Json config, ReadJsonObject(model / kConfigFile));
  RETURN_IF_ERROR(WithContext(CheckQuantization(model, config), model));
  return config;
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::filesystem::path& model) {
  if (IsGgufPath(model)) return OpenGgufCheckpoint(model);
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(model / kConfigFile));
  ASSIGN_OR_RETURN(TensorFiles stored, TensorFiles::Open(model));
  Checkpoint checkpoint{.files = std::move(stored.files)};
  RETURN_IF_ERROR(WithContext(ImportQuantized(model, config, stored.tensors, checkpoint), model));
  for (const auto& [name, tensor] : stored.tensors) {
    if (!checkpoint.weights.emplace(name, StoredWeight::Plain(tensor)).second) {
      return Invalid("%s: %s is stored both quantized and plain", model.string(), Quoted(name));
    }
  }
  return checkpoint;
}

void Checkpoint::Evict(const StoredWeight& weight) const {
  for (const std::span<const std::byte> data : weight.data) {
    for (const MappedFile& file : files) file.Evict(data);
  }
}

}  // namespace bitsift
