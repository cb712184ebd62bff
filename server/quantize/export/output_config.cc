#include "server/quantize/export/output_config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "server/checkpoint/importers/native.h"
#include "server/model/families/families.h"
#include "server/quantize/pruning.h"

namespace bitsift::quantizer {
namespace {

// By name, since another list, such as one of tokens, may happen to be as long as these.
constexpr std::array kListsByLayer = {"layer_types",       "mlp_layer_types",
                                      "layers_block_type", "no_rope_layers",
                                      "layer_rope_theta",  "num_attention_heads_per_layer"};
constexpr const char* kLetterByLayer = "hybrid_override_pattern";
constexpr const char* kSettingsByNumber = "per_layer_config";

void KeepEntriesOfLayers(Json& section, size_t count, const std::vector<int>& layers) {
  for (const char* key : kListsByLayer) {
    const Json* list = FindMember(section, key);
    if (list == nullptr || !list->is_array() || list->size() != count) continue;
    Json kept = Json::array();
    for (const int layer : layers) kept.push_back((*list)[layer]);
    section[key] = kept;
  }
  if (const std::string letters = GetMember<std::string>(section, kLetterByLayer).value_or("");
      letters.size() == count) {
    std::string kept;
    for (const int layer : layers) kept += letters[layer];
    section[kLetterByLayer] = kept;
  }
  const Json* settings = FindMember(section, kSettingsByNumber);
  if (settings == nullptr || !settings->is_object()) return;
  Json kept = Json::object();
  for (const auto& [key, value] : settings->items()) {
    int layer = 0;
    if (!absl::SimpleAtoi(key, &layer)) continue;
    const auto place = std::ranges::find(layers, layer);
    if (place != layers.end()) kept[std::to_string(place - layers.begin())] = value;
  }
  section[kSettingsByNumber] = kept;
}

std::string_view LayerTypeOf(const model::LayerSpec& layer, bool by_patterns) {
  if (model::FindBlock<model::ShortConvSpec>(layer) != nullptr) return "conv";
  if (model::FindBlock<model::DeltaNetSpec>(layer) != nullptr ||
      model::FindBlock<model::Mamba2Spec>(layer) != nullptr)
    return "linear_attention";
  const auto* attention = model::FindBlock<model::AttentionSpec>(layer);
  if (attention != nullptr && attention->window > 0)
    return by_patterns ? "local" : "sliding_attention";
  return by_patterns ? "global" : "full_attention";
}

// Patterns that count layers no longer hold, so each layer's kind is written out.
void ListLayerKinds(Json& section, const model::ModelSpec& spec, const std::vector<int>& layers) {
  const model::PrunableKeys& keys = spec.prunable;
  const bool by_patterns = !keys.window_patterns.empty();
  Json types = Json::array();
  Json dense = Json::array();
  for (size_t i = 0; i < layers.size(); ++i) {
    const model::LayerSpec& layer = spec.layers[layers[i]];
    types.push_back(LayerTypeOf(layer, by_patterns));
    if (model::FindBlock<model::MixtureSpec>(layer) == nullptr) dense.push_back(i);
  }
  const bool is_mixed = std::ranges::any_of(spec.layers, [&](const model::LayerSpec& layer) {
    return LayerTypeOf(layer, by_patterns) != LayerTypeOf(spec.layers[0], by_patterns);
  });
  const bool is_listed =
      std::ranges::any_of(std::array{"layer_types", "layers_block_type", kLetterByLayer},
                          [&](const char* key) { return FindMember(section, key) != nullptr; });
  if (by_patterns) {
    section[std::string(keys.window_patterns)] = Json::array({Json::array({types, 1})});
    section["attention_layers"] = types;
  } else if (!is_listed && (is_mixed || section.contains("layer_types"))) {
    section["layer_types"] = types;
  }
  if (!keys.dense_layers.empty()) {
    section[std::string(keys.expert_layer_step)] = 1;
    section[std::string(keys.dense_layers)] = dense;
  }
  if (!keys.first_expert_layer.empty())
    section[std::string(keys.first_expert_layer)] = dense.size();
}

void StateSizes(Json& section, const model::ModelSpec& spec) {
  const model::PrunableKeys& keys = spec.prunable;
  if (const auto mlps = model::BlocksOf<model::MlpSpec>(spec); !mlps.empty())
    section[std::string(keys.mlp_size)] = mlps[0]->size;
  if (!keys.adjusts_mlp_size.empty()) section[std::string(keys.adjusts_mlp_size)] = false;
  const auto mixtures = model::BlocksOf<model::MixtureSpec>(spec);
  if (mixtures.empty()) return;
  section[std::string(keys.expert_size)] = mixtures[0]->size;
  const std::optional<model::MlpSpec>& shared = mixtures[0]->shared;
  if (shared && !keys.shared_expert_size.empty())
    section[std::string(keys.shared_expert_size)] = shared->size;
}

// A load tells a transposed stack by the shape of the down matrices, and a quantized one never is
// transposed. So only square stacks, whose shape tells nothing, are stored as the family has them.
void ChooseStorage(const model::MixtureSpec& usual, int hidden_size, model::MixtureSpec& mixture) {
  using Storage = model::MixtureSpec::Storage;
  if (mixture.storage == Storage::kEach) return;
  const bool is_square =
      mixture.size == (mixture.latent_size > 0 ? mixture.latent_size : hidden_size);
  mixture.storage =
      is_square && usual.storage == Storage::kTransposed ? Storage::kTransposed : Storage::kStacked;
}

}  // namespace

Json ShrinkConfig(Json original, const model::ModelSpec& pruned, const std::vector<int>& layers) {
  const model::PrunableKeys& keys = pruned.prunable;
  original.erase("quantization_config");
  original.erase("compression_config");
  Json& section = keys.section.empty() ? original : original[std::string(keys.section)];
  section[std::string(keys.layers)] = layers.size();
  section[std::string(keys.tied_head)] = pruned.head.tied;
  StateSizes(section, pruned);
  if (std::ssize(layers) == pruned.layer_count()) return original;
  KeepEntriesOfLayers(section, pruned.layers.size(), layers);
  ListLayerKinds(section, pruned, layers);
  return original;
}

absl::StatusOr<model::ModelSpec> OutputSpec(const Json& original, const model::ModelSpec& spec,
                                            double pruned_share, const std::vector<int>& layers) {
  const auto refuse = [](const std::string& reason) {
    return absl::UnimplementedError("config.json could not describe the result: " + reason);
  };
  const auto reads_cache = [](const auto* attention) { return attention->kv_layer.has_value(); };
  if (std::ssize(layers) < spec.layer_count() &&
      (spec.embedding.per_layer_size > 0 ||
       std::ranges::any_of(model::BlocksOf<model::AttentionSpec>(spec), reads_cache)))
    return absl::UnimplementedError(
        "this model's layers share a KV cache or a per-layer embedding");
  const model::ModelSpec pruned = PrunedSpec(spec, pruned_share);
  // Through its text, as only parsing makes a number unsigned.
  const absl::StatusOr<model::ModelSpec> found =
      model::ParseModelSpec(Json::parse(ShrinkConfig(original, pruned, layers).dump()));
  if (!found.ok()) return refuse(std::string(found.status().message()));
  // Unlike `spec`, this owes nothing to the forms in which the checkpoint stores its tensors.
  ASSIGN_OR_RETURN(const model::ModelSpec parsed, model::ParseModelSpec(original));
  const model::ModelSpec wanted = KeepLayers(PrunedSpec(parsed, pruned_share), layers);
  if (found->layers.size() != layers.size()) return refuse("it would have other layers");

  model::ModelSpec result = KeepLayers(pruned, layers);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (found->layers[i] != wanted.layers[i])
      return refuse(absl::StrFormat("layer %d would load with other settings", layers[i]));
    if (auto* mixture = model::FindBlock<model::MixtureSpec>(result.layers[i])) {
      ChooseStorage(*model::FindBlock<model::MixtureSpec>(wanted.layers[i]), spec.hidden_size,
                    *mixture);
    }
  }
  return result;
}

Json NativeSettings(const Catalog& catalog, const Json& recipe, bool head_mixer) {
  Json tensors = Json::object();
  for (const auto& [name, entry] : catalog.matrices) {
    if (IsQuantized(ParseFormat(entry.format)->codec))
      tensors[name] = {{"format", entry.format}, {"shape", entry.shape}};
  }
  return {{"quant_method", checkpoint::kNativeMethod},
          {"format_version", checkpoint::kNativeVersion},
          {"head_mixer", head_mixer},
          {"recipe", recipe},
          {"sha256", catalog.checksums},
          {"tensors", tensors}};
}

Json ShardIndexOf(const Catalog& catalog) {
  return {{"metadata", {{"total_size", catalog.bytes}}}, {"weight_map", catalog.shards}};
}

}  // namespace bitsift::quantizer
