// OLMoE, and OLMo 3, whose files have the name of OLMo 2.

#include <nlohmann/json.hpp>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

GgufArchitecture Olmoe() {
  GgufArchitecture olmoe = GgufDecoder("olmoe", "olmoe");
  AddGgufExperts(olmoe, "num_experts");
  olmoe.flags = {{"expert_weights_norm", "norm_topk_prob"}};
  return olmoe;
}

// The first files have YaRN's whole mscale under a key that otherwise multiplies it.
absl::Status AddOlmoSettings(GgufSettings& settings, Json& config) {
  RETURN_IF_ERROR(AddGgufWindows(settings, config, 4));
  Json& full = config["rope_parameters"]["full_attention"];
  if (full["rope_type"] != "yarn" || settings.Has("rope.scaling.yarn_attn_factor"))
    return absl::OkStatus();
  return settings.Copy<double>({{"rope.scaling.attn_factor", "attention_factor"}}, full);
}

GgufArchitecture Olmo3() {
  GgufArchitecture olmo = GgufDecoder("olmo2", "olmo3");
  olmo.optional_sizes["attention.sliding_window"] = "sliding_window";
  olmo.steps = {AddGgufHeads, AddGgufRopeByLayerType, AddOlmoSettings};
  UseSandwichNames(olmo);
  return olmo;
}

}  // namespace

std::vector<GgufArchitecture> OlmoArchitectures() { return {Olmoe(), Olmo3()}; }

}  // namespace bitsift::checkpoint
