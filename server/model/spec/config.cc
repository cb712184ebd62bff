#include "server/model/spec/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"
#include "server/checkpoint/checkpoint.h"
#include "server/model/spec/settings.h"

namespace bitsift {
namespace {

// Well above any published model, and low enough that no product of sizes overflows.
constexpr int64_t kMaxLayers = 1 << 10;
constexpr int64_t kMaxHeads = 1 << 10;
constexpr int64_t kMaxWidth = 1 << 18;
constexpr int64_t kMaxVocabulary = 1 << 21;
constexpr int64_t kMaxContext = 1 << 24;
constexpr double kMaxCap = 1e9;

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
                            std::optional<int64_t> derived = std::nullopt) {
  return GetSize(json, setting.key, most, setting.fallback != 0 ? setting.fallback : derived);
}

// For a setting that null turns off, as 0 does, although an absent one has its fallback.
template <typename T>
absl::StatusOr<T> GetUnlessOff(const Json& json, const Setting<T>& setting, T most) {
  if (const auto found = json.find(setting.key); found != json.end() && found->is_null()) return 0;
  ASSIGN_OR_RETURN(const T value, Get<T>(json, setting));
  if (value < 0 || value > most) {
    return Invalid("\"%s\" must be from 0 to %g, but is %g", setting.key, most, value);
  }
  return value;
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
  ASSIGN_OR_RETURN(config.vocabulary, GetSize(json, keys.vocabulary, kMaxVocabulary));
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
  if (name == "gelu" || name == "gelu_python") return Activation::kGelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    return Activation::kGeluTanh;
  }
  return Unsupported("the activation \"%s\" is not supported: expected silu, gelu or gelu_new",
                     name);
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

// Appends whether a layer of this type, which `key` gives, has a window.
absl::Status AddLayerType(const Json& type, std::string_view key, std::vector<bool>& windowed) {
  const bool has_window = type == "sliding_attention" || type == "local";
  if (!has_window && type != "full_attention" && type != "global") {
    return Unsupported("\"%s\" has the type %.60s: expected full_attention or sliding_attention",
                       key, type.is_string() ? type.dump() : type.type_name());
  }
  windowed.push_back(has_window);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<bool>> ExpandPatterns(const Json& patterns, std::string_view key) {
  std::vector<bool> windowed;
  for (const Json& pattern : patterns) {
    if (!pattern.is_array() || pattern.size() != 2 || pattern[0].empty() ||
        !pattern[1].is_number_unsigned()) {
      return Invalid("\"%s\" must be a list of [[types], repeats]", key);
    }
    for (uint64_t i = 0; i < pattern[1].get<uint64_t>(); ++i) {
      if (windowed.size() > kMaxLayers)
        return Invalid("\"%s\" has over %d layers", key, kMaxLayers);
      for (const Json& type : pattern[0]) RETURN_IF_ERROR(AddLayerType(type, key, windowed));
    }
  }
  return windowed;
}

absl::StatusOr<std::vector<bool>> ReadWindowedLayers(const Json& json, const WindowKeys& keys,
                                                     bool has_size, int layers) {
  const std::string_view key = keys.patterns.empty() ? "layer_types" : keys.patterns;
  const Json* types = FindMember(json, key);
  std::vector<bool> windowed;
  if (types == nullptr) {
    ASSIGN_OR_RETURN(const int64_t first, Get<int64_t>(json, keys.first_layer));
    ASSIGN_OR_RETURN(const int64_t period, Get<int64_t>(json, keys.period));
    for (int layer = 0; layer < layers; ++layer) {
      // The default pattern is ["global", "local"].
      windowed.push_back(!keys.patterns.empty() ? layer % 2 == 1
                         : period > 0           ? (layer + 1) % period != 0
                                                : has_size && layer >= first);
    }
  } else if (!types->is_array()) {
    return Invalid("\"%s\" must be a list", key);
  } else if (keys.patterns.empty()) {
    for (const Json& type : *types) RETURN_IF_ERROR(AddLayerType(type, key, windowed));
  } else {
    ASSIGN_OR_RETURN(windowed, ExpandPatterns(*types, key));
  }
  if (std::ssize(windowed) != layers) {
    return Invalid("\"%s\" describes %d layers, but there are %d", key, windowed.size(), layers);
  }
  return windowed;
}

absl::StatusOr<std::vector<int>> ReadWindows(const Json& json, const WindowKeys& keys, int layers) {
  ASSIGN_OR_RETURN(const bool enabled, Get<bool>(json, keys.enabled));
  ASSIGN_OR_RETURN(const int64_t given, GetUnlessOff<int64_t>(json, keys.size, INT32_MAX));
  const int size = enabled ? static_cast<int>(given) : 0;
  ASSIGN_OR_RETURN(const std::vector<bool> windowed,
                   ReadWindowedLayers(json, keys, size > 0, layers));
  std::vector<int> windows;
  for (const bool has_window : windowed) {
    if (has_window && keys.size.key.empty()) {
      return Unsupported("\"layer_types\" with a window are not supported in this architecture");
    }
    if (has_window && size == 0) {
      return Invalid("layer %d has a sliding window, but \"%s\" turns it off", windows.size(),
                     enabled ? keys.size.key : keys.enabled.key);
    }
    windows.push_back(has_window ? size : 0);
  }
  return windows;
}

absl::Status ReadPositions(const Json& json, const ConfigKeys& keys, ModelConfig& config) {
  ASSIGN_OR_RETURN(config.windows, ReadWindows(json, keys.window, config.layers));
  if (!config.family->tensors.positions.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(config.ropes, ReadRopes(json, keys.rope, config.head_size, config.context));
  // Model cards tell people to add YaRN's settings, and to leave the context as it is.
  config.context = static_cast<int>(
      std::clamp<double>(config.ropes[0].stretched_context, config.context, kMaxContext));
  return absl::OkStatus();
}

absl::Status ReadMultipliers(const Json& json, const ConfigKeys& keys, ModelConfig& config) {
  for (const auto& [setting, value] :
       {std::pair{keys.embedding_multiplier, &config.embedding_multiplier},
        {keys.attention_multiplier, &config.attention_multiplier},
        {keys.residual_multiplier, &config.residual_multiplier},
        {keys.logit_divisor, &config.logit_divisor}}) {
    ASSIGN_OR_RETURN(*value, GetPositive(json, setting.key, setting.fallback));
  }
  ASSIGN_OR_RETURN(const double size,
                   GetPositive(json, keys.scale_by_size.key, keys.scale_by_size.fallback));
  config.attention_multiplier /= std::sqrt(size);
  if (keys.scale_embedding) config.embedding_multiplier *= std::sqrt(config.hidden_size);
  ASSIGN_OR_RETURN(config.score_cap, GetUnlessOff(json, keys.score_cap, kMaxCap));
  ASSIGN_OR_RETURN(config.logit_cap, GetUnlessOff(json, keys.logit_cap, kMaxCap));
  return absl::OkStatus();
}

absl::Status RefuseUnsupported(const Json& json, const ConfigKeys& keys) {
  // Models add these to any family, for their own code or another server's to follow.
  std::vector<std::string_view> unsupported = {"dual_chunk_attention_config", "rope_interleaved",
                                               "use_bidirectional_attention"};
  unsupported.insert(unsupported.end(), keys.unsupported.begin(), keys.unsupported.end());
  for (const std::string_view key : unsupported) {
    const Json* value = FindMember(json, key);
    if (value != nullptr && *value != false) return Unsupported("\"%s\" is not supported", key);
  }
  ASSIGN_OR_RETURN(const bool sliding, GetMember<bool>(json, "use_sliding_window", false));
  if (sliding && keys.window.size.key.empty()) {
    return Unsupported("\"use_sliding_window\" is not supported in this architecture");
  }
  ASSIGN_OR_RETURN(const bool causal, GetMember<bool>(json, "is_causal", true));
  if (!causal) return Unsupported("\"is_causal\": false is not supported");
  if (const Json* layers = FindMember(json, "per_layer_config");
      layers != nullptr && !layers->empty()) {
    return Unsupported("\"per_layer_config\" is not supported");
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelConfig> ParseConfig(const Json& whole) {
  ModelConfig config;
  ASSIGN_OR_RETURN(config.family, FindFamily(whole));
  const ConfigKeys& keys = config.family->keys;
  const Json* section = keys.section.empty() ? &whole : FindMember(whole, keys.section);
  if (section == nullptr || !section->is_object()) {
    return Invalid("\"%s\" must be an object", keys.section);
  }
  const Json& json = *section;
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
  if (const Json* quantization = FindMember(whole, "quantization_config")) {
    ASSIGN_OR_RETURN(config.head_mixer, GetMember<bool>(*quantization, "head_mixer", false));
  }
  ASSIGN_OR_RETURN(config.qkv_bias, Get<bool>(json, keys.qkv_bias));
  ASSIGN_OR_RETURN(config.attention_output_bias, Get<bool>(json, keys.attention_output_bias));
  ASSIGN_OR_RETURN(config.mlp_bias, Get<bool>(json, keys.mlp_bias));
  ASSIGN_OR_RETURN(config.scale_by_head_size, Get<bool>(json, keys.scale_by_head_size));
  ASSIGN_OR_RETURN(config.scale_by_layer, Get<bool>(json, keys.scale_by_layer));
  ASSIGN_OR_RETURN(config.parallel_residual, Get<bool>(json, keys.parallel_residual));
  RETURN_IF_ERROR(ReadPositions(json, keys, config));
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
