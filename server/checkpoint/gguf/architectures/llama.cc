// Llama, and the architectures that differ from it by little.

#include <nlohmann/json.hpp>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

absl::Status ChooseLlamaType(GgufSettings& /*settings*/, Json& config) {
  if (config.contains("sliding_window")) config["model_type"] = "mistral";
  if (config.contains("num_local_experts")) config["model_type"] = "mixtral";
  return absl::OkStatus();
}

GgufArchitecture Llama() {
  GgufArchitecture llama = GgufDecoder("llama", "llama");
  llama.optional_sizes.insert({{"expert_count", "num_local_experts"},
                               {"expert_used_count", "num_experts_per_tok"},
                               {"attention.sliding_window", "sliding_window"}});
  llama.steps.push_back(ChooseLlamaType);
  UseMixtralNames(llama);
  llama.permutes_qk = true;
  return llama;
}

// The file lacks "mscale", which is 1 in Mistral's models.
absl::Status AddMistralMscale(GgufSettings& settings, Json& config) {
  Json& scaling = config["rope_scaling"];
  if (scaling["rope_type"] != "yarn") return absl::OkStatus();
  scaling["mscale"] = 1;
  return settings.Copy<double>({{"rope.scaling.yarn_log_multiplier", "mscale_all_dim"}}, scaling);
}

GgufArchitecture Mistral3() {
  GgufArchitecture mistral = GgufDecoder("mistral3", "ministral3");
  mistral.defaults = R"({"rope_scaling": {"rope_type": "default"}})";
  mistral.steps = {AddGgufHeads, AddGgufRope, AddMistralMscale, AddGgufQueryScaling};
  mistral.permutes_qk = true;
  return mistral;
}

// Older files lack the key, and have the usual pattern.
absl::Status AddRopePattern(GgufSettings& settings, Json& config) {
  constexpr std::string_view kPattern = "attention.rope_pattern";
  if (!settings.Has(kPattern)) return absl::OkStatus();
  ASSIGN_OR_RETURN(config["no_rope_layers"], settings.GetEach(kPattern));
  return absl::OkStatus();
}

GgufArchitecture SmolLm3() {
  GgufArchitecture smol = GgufDecoder("smollm3", "smollm3");
  smol.steps.push_back(AddRopePattern);
  smol.permutes_qk = true;
  return smol;
}

GgufArchitecture Phi3() {
  GgufArchitecture phi = GgufDecoder("phi3", "phi3");
  phi.optional_sizes["attention.sliding_window"] = "sliding_window";
  phi.layer_modules["attn_qkv"] = "self_attn.qkv_proj";
  phi.layer_modules["ffn_up"] = "mlp.gate_up_proj";
  return phi;
}

}  // namespace

std::vector<GgufArchitecture> LlamaArchitectures() {
  return {Llama(), Mistral3(), SmolLm3(), Phi3()};
}

}  // namespace bitsift::checkpoint
