// The GgufConfigSteps for RoPE. They follow AddGgufHeads.
#pragma once

#include <array>
#include <string_view>

#include "absl/status/status.h"
#include "base/json.h"
#include "server/checkpoint/gguf/architectures/settings.h"

namespace bitsift::checkpoint {

// Tensors that are settings, not weights: the divisors of RoPE's frequencies in any context, in a
// short one and in a long one.
inline constexpr std::array<std::string_view, 3> kRopeTensors = {
    "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"};

// One RoPE for all layers. Any "rope_scaling" in the architecture's defaults is added to.
absl::Status AddGgufRope(GgufSettings& settings, Json& config);

// "rope_parameters" for the full layers, whose heads may have a "global_head_dim", and for those
// with a window, which are never scaled.
absl::Status AddGgufRopeByLayerType(GgufSettings& settings, Json& config);

// Mistral's scaling of queries by their position. It follows AddGgufRope, and "rope_scaling" must
// have a default.
absl::Status AddGgufQueryScaling(GgufSettings& settings, Json& config);

}  // namespace bitsift::checkpoint
