#pragma once

#include "server/quantize/methods/module_fitting.h"

namespace bitsift::quantizer {

struct MixtureTask {
  BlockIndex index;
  const model::MixtureSpec& pruned;
  const DeviceModules& teacher;  // the original layer, if the recipe distills
};

// Fits the router, and then each expert on the tokens that the quantized model routes to it. One
// that gets none is rounded, with a warning. `streams` are the mixture's inputs, and stay so.
absl::Status FitMixture(const FitContext& context, const MixtureTask& task, HostModules& layer,
                        Streams& streams);

}  // namespace bitsift::quantizer
