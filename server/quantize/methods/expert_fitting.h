#pragma once

#include "server/quantize/methods/module_fitting.h"

namespace bitsift::quantizer {

// Fits the router, and then each expert on the tokens that the quantized model routes to it. One
// that gets none is rounded, with a warning. `streams` are the experts' inputs.
absl::Status FitExperts(const FitContext& context, BlockIndex index, int64_t kept_channels,
                        HostModules& layer, const Streams& streams);

}  // namespace bitsift::quantizer
