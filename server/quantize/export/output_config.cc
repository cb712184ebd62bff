#include "server/quantize/export/output_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/checkpoint/importers/native.h"

namespace bitsift::quantizer {
namespace {

// Patterns that count layers no longer hold, so each layer's kind is written out.
void ListLayerKinds(Json& section, const ModelConfig& config, const std::vector<int>& layers) {
  const ConfigKeys& keys = config.family->keys;
  const bool by_patterns = !keys.window.patterns.empty();
  Json types = Json::array();
  Json dense = Json::array();
  for (size_t i = 0; i < layers.size(); ++i) {
    const bool has_window = config.windows[layers[i]] > 0;
    types.push_back(by_patterns ? (has_window ? "local" : "global")
                                : (has_window ? "sliding_attention" : "full_attention"));
    if (!config.HasExperts(layers[i])) dense.push_back(i);
  }
  const auto [narrowest, widest] = std::ranges::minmax(config.windows);
  if (by_patterns) {
    section[std::string(keys.window.patterns)] = Json::array({Json::array({types, 1})});
    section["attention_layers"] = types;
  } else if (narrowest != widest || section.contains("layer_types")) {
    section["layer_types"] = types;
  }
  if (!keys.experts.dense_layers.empty()) {
    section[std::string(keys.experts.layer_step.key)] = 1;
    section[std::string(keys.experts.dense_layers)] = dense;
  }
}

}  // namespace

Json ShrinkConfig(Json original, const ModelConfig& pruned, const std::vector<int>& layers) {
  const ConfigKeys& keys = pruned.family->keys;
  original.erase("quantization_config");
  original.erase("compression_config");
  Json& section = keys.section.empty() ? original : original[std::string(keys.section)];
  section[std::string(keys.layers.key)] = layers.size();
  section[std::string(keys.tied_head.key)] = pruned.tied_head;
  section[std::string(keys.mlp_size.key)] = pruned.mlp_size;
  // Some families have one key for both sizes.
  if (pruned.experts.count > 0) section[std::string(keys.experts.size.key)] = pruned.experts.size;
  if (std::ssize(layers) < pruned.layers) ListLayerKinds(section, pruned, layers);
  return original;
}

Json NativeSettings(const Catalog& catalog, const Json& recipe, bool head_mixer) {
  Json tensors = Json::object();
  for (const auto& [name, entry] : catalog.matrices) {
    if (IsQuantized(ParseFormat(entry.format)->codec))
      tensors[name] = {{"format", entry.format}, {"shape", entry.shape}};
  }
  return {{"quant_method", kNativeMethod}, {"format_version", kNativeVersion},
          {"head_mixer", head_mixer},      {"recipe", recipe},
          {"sha256", catalog.checksums},   {"tensors", tensors}};
}

Json ShardIndexOf(const Catalog& catalog) {
  return {{"metadata", {{"total_size", catalog.bytes}}}, {"weight_map", catalog.shards}};
}

}  // namespace bitsift::quantizer
