#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "server/cli/cache/cache.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"

namespace bitsift::cli {

absl::Status RunPull(const PullFlags& flags) {
  const serving::LoadSettings& settings = flags.model;
  const bool quantizes = settings.weights.quantize || settings.weights.quantize_head;
  if (quantizes && settings.weight_cache_mb == 0)
    return Invalid("--quantize fills the weight cache, which --weight-cache-mb 0 turns off");
  ProgressDisplay display;
  ASSIGN_OR_RETURN(const std::filesystem::path path,
                   serving::FetchModel(settings, serving::WantedFiles::kWeightsAndText,
                                       display.AsProgress(), PrintedHubLog()));
  // An image's build should fail here, and not its first start.
  RETURN_IF_ERROR(model::InspectModel(path, settings.weights).status());
  if (quantizes)
    RETURN_IF_ERROR(serving::FillWeightCache(settings, path, display.AsProgress(), PrintNote));
  if (flags.json) {
    PrintJson({{"model", settings.model}, {"path", path.string()}});
  } else {
    absl::PrintF("%s\n", path.string());
  }
  return absl::OkStatus();
}

}  // namespace bitsift::cli
