#include "server/checkpoint/checkpoint.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/gguf/gguf.h"
#include "server/checkpoint/importers/importers.h"
#include "server/checkpoint/safetensors/tensor_files.h"

namespace bitsift::checkpoint {

absl::StatusOr<Json> ReadCheckpointConfig(const std::filesystem::path& model) {
  if (IsGgufPath(model)) return ReadGgufConfig(model);
  return ReadJsonObject(model / kConfigFile);
}

absl::Status CheckCheckpointFormat(const std::filesystem::path& model, const Json& config) {
  if (IsGgufPath(model)) return absl::OkStatus();
  return WithContext(CheckQuantization(model, config), model);
}

bool MayBeQuantized(const std::filesystem::path& model) {
  const auto is_there = [&](const char* file) { return HasEntry(model / file); };
  if (IsGgufPath(model) || std::ranges::any_of(kQuantizationFiles, is_there)) return true;
  const absl::StatusOr<Json> config = ReadJsonObject(model / kConfigFile);
  if (!config.ok()) return false;
  const Json* text = FindMember(*config, "text_config");
  return FindMember(*config, "quantization_config") != nullptr ||
         (text != nullptr && FindMember(*text, "quantization_config") != nullptr);
}

absl::StatusOr<Checkpoint> OpenCheckpoint(const std::filesystem::path& model,
                                          const std::function<bool(const std::string&)>& unwanted) {
  if (IsGgufPath(model)) return OpenGgufCheckpoint(model, GgufPart::kModel);
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(model / kConfigFile));
  ASSIGN_OR_RETURN(TensorFiles stored, TensorFiles::Open(model));
  if (unwanted)
    std::erase_if(stored.tensors, [&](const auto& tensor) { return unwanted(tensor.first); });
  Checkpoint checkpoint{.files = std::move(stored.files)};
  RETURN_IF_ERROR(WithContext(ImportQuantized(model, config, stored.tensors, checkpoint), model));
  for (const auto& [name, tensor] : stored.tensors) {
    if (!checkpoint.weights.emplace(name, StoredWeight::Plain(tensor)).second) {
      return Invalid("%s: %s is stored both quantized and plain", model.string(), Quoted(name));
    }
  }
  if (HasEntry(model / "adapter_config.json")) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s holds an adapter (adapter_config.json), which is not supported: merge it into the "
        "weights, or move it away to serve the model without it",
        model.string()));
  }
  return checkpoint;
}

absl::StatusOr<Checkpoint> OpenMtpCheckpoint(
    const std::filesystem::path& model, const std::function<bool(const std::string&)>& unwanted) {
  if (IsGgufPath(model)) return OpenGgufCheckpoint(model, GgufPart::kMtpHead);
  return OpenCheckpoint(model, unwanted);
}

}  // namespace bitsift::checkpoint
