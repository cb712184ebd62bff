#include "server/quantize/export/output_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/checkpoint/importers/native.h"

namespace bitsift::quantizer {
namespace {

// Patterns that count layers no longer hold, so each layer's kind is written out.
void ListLayerKinds(Json& section, const model::ModelSpec& spec, const std::vector<int>& layers) {
  const model::PrunableKeys& keys = spec.prunable;
  const bool by_patterns = !keys.window_patterns.empty();
  const auto has_window = [](const model::LayerSpec& layer) {
    return model::FindBlock<model::AttentionSpec>(layer)->window > 0;
  };
  Json types = Json::array();
  Json dense = Json::array();
  for (size_t i = 0; i < layers.size(); ++i) {
    const model::LayerSpec& layer = spec.layers[layers[i]];
    const char* windowed = by_patterns ? "local" : "sliding_attention";
    const char* full = by_patterns ? "global" : "full_attention";
    types.push_back(has_window(layer) ? windowed : full);
    if (model::FindBlock<model::MixtureSpec>(layer) == nullptr) dense.push_back(i);
  }
  const bool is_mixed =
      std::ranges::any_of(spec.layers, has_window) && !std::ranges::all_of(spec.layers, has_window);
  if (by_patterns) {
    section[std::string(keys.window_patterns)] = Json::array({Json::array({types, 1})});
    section["attention_layers"] = types;
  } else if (is_mixed || section.contains("layer_types")) {
    section["layer_types"] = types;
  }
  if (!keys.dense_layers.empty()) {
    section[std::string(keys.expert_layer_step)] = 1;
    section[std::string(keys.dense_layers)] = dense;
  }
}

}  // namespace

Json ShrinkConfig(Json original, const model::ModelSpec& pruned, const std::vector<int>& layers) {
  const model::PrunableKeys& keys = pruned.prunable;
  original.erase("quantization_config");
  original.erase("compression_config");
  Json& section = keys.section.empty() ? original : original[std::string(keys.section)];
  section[std::string(keys.layers)] = layers.size();
  section[std::string(keys.tied_head)] = pruned.head.tied;
  for (const model::MlpSpec* mlp : model::BlocksOf<model::MlpSpec>(pruned))
    section[std::string(keys.mlp_size)] = mlp->size;
  for (const model::MixtureSpec* mixture : model::BlocksOf<model::MixtureSpec>(pruned))
    section[std::string(keys.expert_size)] = mixture->size;
  if (std::ssize(layers) < pruned.layer_count()) ListLayerKinds(section, pruned, layers);
  return original;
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
