// The JSON files of a quantized model.
#pragma once

#include <vector>

#include "server/quantize/export/shard.h"

namespace bitsift::quantizer {

// The original's config.json, changed to describe only these layers of `pruned`, and with no
// quantization settings.
Json ShrinkConfig(Json original, const model::ModelSpec& pruned, const std::vector<int>& layers);

// config.json's "quantization_config" in our own format.
Json NativeSettings(const Catalog& catalog, const Json& recipe, bool head_mixer);

Json ShardIndexOf(const Catalog& catalog);

}  // namespace bitsift::quantizer
