#include "server/checkpoint/importers/importers.h"

#include <nlohmann/json.hpp>

#include "base/status.h"

namespace bitsift {

absl::Status CheckQuantization(const std::filesystem::path& /*folder*/, const Json& config) {
  const Json* quantization = FindMember(config, "quantization_config");
  if (quantization == nullptr) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat(
      "the checkpoint is already quantized (\"quantization_config\": %s), which is not "
      "supported: serve the original with --quantize",
      GetMember<std::string>(*quantization, "quant_method").value_or("unknown method")));
}

absl::Status ImportQuantized(const std::filesystem::path& folder, const Json& config,
                             StoredTensors& /*tensors*/, Checkpoint& /*checkpoint*/) {
  return CheckQuantization(folder, config);
}

}  // namespace bitsift
