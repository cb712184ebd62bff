// Reading the settings of rotary position embeddings, with their kinds of scaling.
#pragma once

#include <vector>

#include "server/model/families/config/config_reader.h"
#include "server/model/spec/rope.h"

namespace bitsift::model {

// The keys from before "rope_parameters", which comes first where it is given.
struct RopeKeys {
  Setting<double> base = {"rope_theta", 10000};
  Setting<double> window_base;              // with a key, layers with a window have their own RoPE
  Setting<double> share = {.fallback = 1};  // of a head that turns; with no key, it must be all
  int64_t original_context = 0;             // where config.json gives none; 0: the context
  // The text of "rope_parameters" where config.json has neither that nor "rope_scaling".
  std::string_view defaults = "{}";
  // mRoPE gives a token three positions, which are equal in text, so its settings change nothing.
  bool has_mrope = false;
  bool scales_queries = false;  // by "llama_4_scaling_beta"
};

// One RoPE for all layers, or a second for those with a window. An unknown kind of scaling, or an
// unknown setting, is an error.
absl::StatusOr<std::vector<Rope>> ReadRopes(const Json& config, const RopeKeys& keys, int head_size,
                                            int context);

}  // namespace bitsift::model
