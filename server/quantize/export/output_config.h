// The JSON files of a quantized model.
#pragma once

#include <vector>

#include "server/quantize/export/shard.h"

namespace bitsift::quantizer {

// The original's config.json, changed to describe only these layers of `pruned`, and with no
// quantization settings.
Json ShrinkConfig(Json original, const model::ModelSpec& pruned, const std::vector<int>& layers);

// The model that the shards must hold, if `spec` loses `pruned_share` of its channels and keeps
// only `layers`. UNIMPLEMENTED if ShrinkConfig's result would load as another model, or if the
// layers that go share tensors or state with those that stay.
absl::StatusOr<model::ModelSpec> OutputSpec(const Json& original, const model::ModelSpec& spec,
                                            double pruned_share, const std::vector<int>& layers);

// config.json's "quantization_config" in our own format.
Json NativeSettings(const Catalog& catalog, const Json& recipe, bool head_mixer);

Json ShardIndexOf(const Catalog& catalog);

}  // namespace bitsift::quantizer
