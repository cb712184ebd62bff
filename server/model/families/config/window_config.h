// Reading which layers attend through a sliding window.
#pragma once

#include <vector>

#include "server/model/families/config/config_reader.h"

namespace bitsift::model {

// "layer_types", if given, overrides `first_layer` and `period`.
struct WindowKeys {
  Setting<int64_t> size;  // with no key, the family has no windows; null or 0: this model has none
  Setting<bool> enabled = {.fallback = true};
  Setting<int64_t> first_layer;  // layers before this one have no window
  Setting<int64_t> period;       // if not 0, the last of every so many layers has no window
  std::string_view patterns;     // GPT-Neo's way: a list of [["global" or "local", ...], repeats]
  // "layer_types" may name layers that have a recurrent block in place of attention.
  bool has_recurrent_layers = false;
};

// Each layer's window, or 0 for a layer that sees every position.
absl::StatusOr<std::vector<int>> ReadWindows(const Json& json, const WindowKeys& keys, int layers);

// Whether a type in "layer_types" is that of a recurrent block.
bool IsRecurrentType(std::string_view type);

}  // namespace bitsift::model
