#include "server/checkpoint/gguf/config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/architectures/decoder.h"
#include "server/checkpoint/gguf/gguf.h"

namespace bitsift::checkpoint {
namespace {

// Keys that do not affect the logits.
constexpr std::array kHarmlessKeys = {"vocab_size", "tensor_data_layout", "pooling_type",
                                      "rope.scaling.finetuned",
                                      "rope.scaling.original_context_length"};

// Keys that we do not apply in every architecture, with a value at which they change nothing.
constexpr std::pair<std::string_view, double> kNeutralValues[] = {
    {"attention.causal", 1},
    {"attention.clamp_kqv", 0},
    {"attention.max_alibi_bias", 0},
    {"attention.sliding_window", 0},
    {"expert_count", 0},
    {"expert_gating_func", kGgufSoftmax},
    {"expert_group_count", 0},
    {"expert_group_count", 1},
    {"expert_group_used_count", 0},
    {"expert_group_used_count", 1},
    {"expert_shared_feed_forward_length", 0},
    {"expert_used_count", 0},
    {"expert_weights_scale", 1},
    {"rope.scaling.attn_factor", 1},
    {"rope.scaling.yarn_ext_factor", 1},
    {"rope.scaling.yarn_log_multiplier", 0},
};

// Keys outside the architecture's that rotate the weights, and so call for rotating their inputs.
constexpr std::string_view kRotationKeys = "prism.hadamard.";

absl::Status CopyGgufKeys(GgufSettings& settings, Json& config) {
  const GgufArchitecture& architecture = settings.architecture();
  config["model_type"] = architecture.model_type;
  config[architecture.layer_count] = settings.layers();
  for (const auto& [key, member] : architecture.sizes) {
    ASSIGN_OR_RETURN(config[member], settings.GetSize(key));
  }
  for (const auto& [key, member] : architecture.optional_sizes) {
    ASSIGN_OR_RETURN(const int64_t size, settings.GetShared(key, 0));
    if (size != 0) config[member] = size;
  }
  RETURN_IF_ERROR(settings.Copy<double>(architecture.numbers, config));
  return settings.Copy<bool>(architecture.flags, config);
}

absl::Status AddWhatTensorsShow(const GgufSettings& settings, Json& config) {
  const auto& tensors = settings.file().tensors;
  const auto embedding = tensors.find("token_embd.weight");
  if (embedding == tensors.end()) return Invalid("the tensor token_embd.weight is missing");
  config["vocab_size"] = embedding->second.shape[0];
  config["tie_word_embeddings"] = !tensors.contains("output.weight");
  for (const auto& [name, member] : settings.architecture().tensor_flags) {
    const bool has_any = config.value(member, false) || settings.AnyLayerHas(name);
    config[member] = has_any;
  }
  return absl::OkStatus();
}

bool ChangesNothing(const GgufSettings& settings, std::string_view key) {
  const GgufArchitecture& architecture = settings.architecture();
  const absl::StatusOr<double> value = settings.file().metadata.Get<double>(settings.FullKey(key));
  if (const auto fixed = architecture.fixed.find(key); fixed != architecture.fixed.end())
    return value.ok() && *value == fixed->second;
  return std::ranges::count(kHarmlessKeys, key) > 0 ||
         std::ranges::count(architecture.ignored_keys, key) > 0 ||
         (value.ok() && std::ranges::count(kNeutralValues, std::pair(key, *value)) > 0);
}

absl::Status RefuseOtherKeys(const GgufSettings& settings) {
  const std::string prefix = settings.FullKey("");
  for (const auto& [key, value] : settings.file().metadata.values()) {
    const bool is_unapplied = key.starts_with(prefix) &&
                              !settings.IsApplied(key.substr(prefix.size())) &&
                              !ChangesNothing(settings, key.substr(prefix.size()));
    if (is_unapplied || key.starts_with(kRotationKeys)) {
      return absl::UnimplementedError(
          absl::StrFormat("the setting %s is not supported", Quoted(key)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Json> MakeConfig(const Gguf& gguf) {
  ASSIGN_OR_RETURN(GgufSettings settings, GgufSettings::Of(gguf));
  return MakeGgufConfig(settings);
}

}  // namespace

absl::StatusOr<Json> MakeGgufConfig(GgufSettings& settings) {
  Json config = Json::parse(settings.architecture().defaults);
  RETURN_IF_ERROR(CopyGgufKeys(settings, config));
  if (!settings.file().tensors.empty()) RETURN_IF_ERROR(AddWhatTensorsShow(settings, config));
  for (const GgufConfigStep step : settings.architecture().steps)
    RETURN_IF_ERROR(step(settings, config));
  RETURN_IF_ERROR(RefuseOtherKeys(settings));
  return config;
}

absl::Status CheckGgufSettings(const GgufMetadata& metadata) {
  return MakeConfig({.metadata = metadata}).status();
}

absl::StatusOr<Json> ReadGgufConfig(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Gguf gguf, Gguf::Open(path));
  if (gguf.tensors.empty()) return Invalid("%s has no tensors", path.string());
  absl::StatusOr<Json> config = MakeConfig(gguf);
  RETURN_IF_ERROR(WithContext(config.status(), path.string()));
  return config;
}

}  // namespace bitsift::checkpoint
