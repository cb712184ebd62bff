// What pruning leaves of a model's spec.
#pragma once

#include <vector>

#include "server/model/spec/model_spec.h"

namespace bitsift::quantizer {

// With the sizes that its MLPs and experts have after losing `share` of their hidden channels.
model::ModelSpec PrunedSpec(model::ModelSpec spec, double share);

model::ModelSpec KeepLayers(model::ModelSpec spec, const std::vector<int>& layers);

}  // namespace bitsift::quantizer
