// Muse Glimmer.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

// Only the layers with a window have RoPE.
absl::Status AddMuseLayers(GgufSettings& settings, Json& config) {
  RETURN_IF_ERROR(AddGgufWindows(settings, config, 4));
  Json bases;
  for (const Json& type : config["layer_types"])
    bases.push_back(type == "full_attention" ? 0 : config.value("rope_theta", 0.0));
  config["layer_rope_theta"] = bases;
  return absl::OkStatus();
}

// The model's norms of q and k have no weights. The converter makes some up, to hold a factor.
absl::Status AddQkScaleFactor(GgufSettings& settings, Json& config) {
  double product = 1;
  for (const char* module : {"attn_q_norm", "attn_k_norm"}) {
    float factor = 0;
    for (int64_t layer = 0; layer < settings.layers(); ++layer) {
      const std::string name = absl::StrFormat("blk.%d.%s.weight", layer, module);
      ASSIGN_OR_RETURN(const std::vector<float> weights, settings.ReadFactors(name));
      if (layer == 0 && !weights.empty()) factor = weights[0];
      if (std::ranges::count(weights, factor) == std::ssize(weights)) continue;
      return absl::UnimplementedError(
          absl::StrFormat("the tensor %s must repeat one factor, the same in all layers", name));
    }
    if (factor == 0 && !settings.file().tensors.empty())
      return Invalid("the tensor blk.0.%s.weight is missing", module);
    product *= factor;
  }
  config["qk_scale_factor"] = product;
  return absl::OkStatus();
}

GgufArchitecture MuseGlimmer() {
  using enum GgufSpecialTensor::Form;
  GgufArchitecture muse = GgufDecoder("muse-glimmer", "muse_glimmer_text");
  muse.sizes["attention.sliding_window"] = "sliding_window";
  muse.numbers.insert({{"final_logit_softcapping", "final_logit_softcapping"},
                       {"logit_scale", "output_multiplier"}});
  muse.steps = {AddGgufHeads, AddGgufRope, AddMuseLayers, AddQkScaleFactor};
  UseSandwichNames(muse);
  muse.layer_modules["attn_gate"] = "self_attn.gate_proj";
  muse.special_tensors = {{"output_norm.weight", {"model.norm.weight"}},
                          {"attn_q_norm.weight", {.form = kSetting}},
                          {"attn_k_norm.weight", {.form = kSetting}}};
  muse.permutes_qk = true;
  muse.adds_one_to_norms = true;
  return muse;
}

}  // namespace

std::vector<GgufArchitecture> MuseArchitectures() { return {MuseGlimmer()}; }

}  // namespace bitsift::checkpoint
