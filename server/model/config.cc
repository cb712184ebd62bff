#include "server/model/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"
#include "server/checkpoint/checkpoint.h"
#include "server/model/rope.h"

namespace bitsift {
namespace {

// Well above any published model, and low enough that no product of sizes overflows.
constexpr int64_t kMaxLayers = 1 << 10;
constexpr int64_t kMaxHeads = 1 << 10;
constexpr int64_t kMaxWidth = 1 << 18;
constexpr int64_t kMaxVocabulary = 1 << 21;
constexpr int64_t kMaxContext = 1 << 24;

template <typename... Args>
absl::Status Unsupported(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::UnimplementedError(absl::StrFormat(format, args...));
}

template <typename T, typename Fallback = T>
absl::StatusOr<T> Get(const Json& json, const Setting<Fallback>& setting) {
  if (setting.key.empty()) return T(setting.fallback);
  return GetMember<T>(json, setting.key, T(setting.fallback));
}

absl::StatusOr<int> GetSize(const Json& json, std::string_view key, int64_t most,
                            std::optional<int64_t> fallback = std::nullopt) {
  if (key.empty()) return *fallback;
  ASSIGN_OR_RETURN(const int64_t size, GetMember<int64_t>(json, key, fallback));
  if (size < 1 || size > most) {
    return Invalid("\"%s\" must be from 1 to %d, but is %d", key, most, size);
  }
  return size;
}

// `derived` stands in for a fallback of 0.
absl::StatusOr<int> GetSize(const Json& json, const Setting<int64_t>& setting, int64_t most,
                            int64_t derived = 0) {
  return GetSize(json, setting.key, most, setting.fallback != 0 ? setting.fallback : derived);
}

absl::StatusOr<const Family*> FindFamily(const Json& json) {
  ASSIGN_OR_RETURN(const std::string type, GetMember<std::string>(json, "model_type"));
  std::string known;
  for (const Family& family : Families()) {
    if (family.name == type) return &family;
    known.append(known.empty() ? "" : ", ").append(family.name);
  }
  return Unsupported("unknown architecture \"%s\": expected one of %s", type, known);
}

absl::Status ReadSizes(const Json& json, const ConfigKeys& keys, ModelConfig& config) {
  ASSIGN_OR_RETURN(config.vocabulary, GetSize(json, "vocab_size", kMaxVocabulary));
  ASSIGN_OR_RETURN(config.hidden_size, GetSize(json, keys.hidden_size, kMaxWidth));
  ASSIGN_OR_RETURN(config.layers, GetSize(json, keys.layers, kMaxLayers));
  ASSIGN_OR_RETURN(config.heads, GetSize(json, keys.heads, kMaxHeads));
  ASSIGN_OR_RETURN(config.kv_heads, GetSize(json, keys.kv_heads, kMaxHeads, config.heads));
  ASSIGN_OR_RETURN(config.head_size,
                   GetSize(json, keys.head_size, kMaxWidth, config.hidden_size / config.heads));
  ASSIGN_OR_RETURN(config.mlp_size,
                   GetSize(json, keys.mlp_size, kMaxWidth, int64_t{4} * config.hidden_size));
  ASSIGN_OR_RETURN(config.context, GetSize(json, keys.context, kMaxContext));
  if (config.heads % config.kv_heads != 0) {
    return Invalid("%d attention heads cannot share %d key-value heads evenly", config.heads,
                   config.kv_heads);
  }
  if (config.head_size == 0 || config.head_size % kHeadSizeQuantum != 0 ||
      config.head_size > kMaxHeadSize) {
    return Unsupported("a head's size must be a multiple of %d up to %d, but is %d",
                       kHeadSizeQuantum, kMaxHeadSize, config.head_size);
  }
  return absl::OkStatus();
}

absl::StatusOr<Activation> ReadActivation(const Json& json, const ConfigKeys& keys) {
  ASSIGN_OR_RETURN(const std::string name, Get<std::string>(json, keys.activation));
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    return Activation::kGeluTanh;
  }
  return Unsupported("the activation \"%s\" is not supported: expected silu or gelu_new", name);
}

absl::StatusOr<ExpertsConfig> ReadExperts(const Json& json, const ExpertKeys& keys, int layers) {
  ExpertsConfig experts;
  if (keys.count == 0) return experts;
  // `transformers` takes either name in every family.
  const char* count_key =
      FindMember(json, "num_experts") != nullptr ? "num_experts" : "num_local_experts";
  ASSIGN_OR_RETURN(experts.count, GetSize(json, count_key, kMaxExperts, keys.count));
  ASSIGN_OR_RETURN(experts.choices,
                   GetSize(json, keys.choices, std::min(experts.count, kMaxChosenExperts)));
  ASSIGN_OR_RETURN(experts.size, GetSize(json, keys.size, kMaxWidth));
  ASSIGN_OR_RETURN(experts.renormalize, Get<bool>(json, keys.renormalize));
  ASSIGN_OR_RETURN(const int step, GetSize(json, keys.layer_step, kMaxLayers));
  const Json* dense = keys.dense_layers.empty() ? nullptr : FindMember(json, keys.dense_layers);
  const auto is_number = [](const Json& layer) { return layer.is_number_integer(); };
  if (dense != nullptr &&
      !(dense->is_array() && std::all_of(dense->begin(), dense->end(), is_number))) {
    return Invalid("\"%s\" must be a list of layers' numbers", keys.dense_layers);
  }
  for (int layer = 0; layer < layers; ++layer) {
    const bool listed =
        dense != nullptr && std::find(dense->begin(), dense->end(), layer) != dense->end();
    experts.in_layer.push_back((layer + 1) % step == 0 && !listed);
  }
  return experts;
}

absl::Status ReadMultipliers(const Json& json, const ConfigKeys& keys, ModelConfig& config) {
  for (const auto& [setting, value] :
       {std::pair{keys.embedding_multiplier, &config.embedding_multiplier},
        {keys.attention_multiplier, &config.attention_multiplier},
        {keys.residual_multiplier, &config.residual_multiplier},
        {keys.logit_divisor, &config.logit_divisor}}) {
    ASSIGN_OR_RETURN(const double given, Get<double>(json, setting));
    *value = static_cast<float>(given);
    if (!std::isnormal(*value) || given < 0)
      return Invalid("\"%s\" must be a positive number, but is %g", setting.key, given);
  }
  return absl::OkStatus();
}

absl::Status RefuseUnsupported(const Json& json, const ConfigKeys& keys) {
  for (const std::string_view key : keys.unsupported) {
    if (FindMember(json, key) != nullptr) return Unsupported("\"%s\" is not supported", key);
  }
  ASSIGN_OR_RETURN(const bool sliding, GetMember<bool>(json, "use_sliding_window", false));
  if (sliding) return Unsupported("\"use_sliding_window\" is not supported");
  ASSIGN_OR_RETURN(const bool causal, GetMember<bool>(json, "is_causal", true));
  if (!causal) return Unsupported("\"is_causal\": false is not supported");
  if (const Json* types = FindMember(json, "layer_types")) {
    const auto is_full = [](const Json& type) { return type == "full_attention"; };
    if (!std::ranges::all_of(*types, is_full)) {
      return Unsupported("\"layer_types\" other than full_attention are not supported");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelConfig> ParseConfig(const Json& json) {
  ModelConfig config;
  ASSIGN_OR_RETURN(config.family, FindFamily(json));
  const ConfigKeys& keys = config.family->keys;
  RETURN_IF_ERROR(RefuseUnsupported(json, keys));
  RETURN_IF_ERROR(ReadSizes(json, keys, config));
  RETURN_IF_ERROR(ReadMultipliers(json, keys, config));
  ASSIGN_OR_RETURN(config.experts, ReadExperts(json, keys.experts, config.layers));
  ASSIGN_OR_RETURN(config.activation, ReadActivation(json, keys));
  ASSIGN_OR_RETURN(const double epsilon, Get<double>(json, keys.norm_epsilon));
  if (epsilon < 0 || epsilon > 1) {
    return Invalid("\"%s\" must be from 0 to 1, but is %g", keys.norm_epsilon.key, epsilon);
  }
  config.norm_epsilon = static_cast<float>(epsilon);
  ASSIGN_OR_RETURN(config.tied_head, Get<bool>(json, keys.tied_head));
  ASSIGN_OR_RETURN(config.qkv_bias, Get<bool>(json, keys.qkv_bias));
  ASSIGN_OR_RETURN(config.attention_output_bias, Get<bool>(json, keys.attention_output_bias));
  ASSIGN_OR_RETURN(config.mlp_bias, Get<bool>(json, keys.mlp_bias));
  ASSIGN_OR_RETURN(config.scale_by_head_size, Get<bool>(json, keys.scale_by_head_size));
  ASSIGN_OR_RETURN(config.scale_by_layer, Get<bool>(json, keys.scale_by_layer));
  if (config.family->tensors.positions.empty()) {
    ASSIGN_OR_RETURN(config.rope_frequencies,
                     RopeFrequencies(json, config.head_size, keys.rope_base));
  }
  return config;
}

}  // namespace

float ModelConfig::AttentionScale(int layer) const {
  const double scale = attention_multiplier / (scale_by_head_size ? std::sqrt(head_size) : 1);
  return static_cast<float>(scale_by_layer ? scale / (layer + 1) : scale);
}

absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const Json json, ReadCheckpointConfig(folder));
  absl::StatusOr<ModelConfig> config = ParseConfig(json);
  RETURN_IF_ERROR(
      WithContext(config.status(), is_directory(folder) ? folder / "config.json" : folder));
  return config;
}

}  // namespace bitsift
