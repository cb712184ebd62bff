#include "server/model/families/config/window_config.h"

#include <nlohmann/json.hpp>

namespace bitsift::model {
namespace {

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
    const auto has_window = [&](int layer) {
      if (!keys.patterns.empty()) return layer % 2 == 1;  // the default is ["global", "local"]
      return period > 0 ? (layer + 1) % period != 0 : has_size && layer >= first;
    };
    for (int layer = 0; layer < layers; ++layer) windowed.push_back(has_window(layer));
  } else if (!types->is_array()) {
    return Invalid("\"%s\" must be a list", key);
  } else if (keys.patterns.empty()) {
    for (const Json& type : *types) {
      if (keys.has_recurrent_layers && type.is_string() &&
          (type == "attention" || IsRecurrentType(type.get<std::string>()))) {
        windowed.push_back(false);
      } else {
        RETURN_IF_ERROR(AddLayerType(type, key, windowed));
      }
    }
  } else {
    ASSIGN_OR_RETURN(windowed, ExpandPatterns(*types, key));
  }
  if (std::ssize(windowed) != layers) {
    return Invalid("\"%s\" describes %d layers, but there are %d", key, windowed.size(), layers);
  }
  return windowed;
}

}  // namespace

bool IsRecurrentType(std::string_view type) {
  return type == "linear_attention" || type == "mamba" || type == "conv";
}

absl::StatusOr<std::vector<int>> ReadWindows(const Json& json, const WindowKeys& keys, int layers) {
  ASSIGN_OR_RETURN(const bool sliding, GetMember<bool>(json, "use_sliding_window", false));
  if (sliding && keys.size.key.empty()) {
    return Unsupported("\"use_sliding_window\" is not supported in this architecture");
  }
  ASSIGN_OR_RETURN(const bool enabled, Get<bool>(json, keys.enabled));
  ASSIGN_OR_RETURN(const int64_t given, GetUnlessOff(json, keys.size));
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

}  // namespace bitsift::model
