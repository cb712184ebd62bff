#pragma once

#include <functional>

#include "server/quantize/methods/module_fitting.h"

namespace bitsift::quantizer {

struct LayerTask {
  static constexpr int kSteps = 4;

  int index = 0;              // in the original model
  int64_t kept_channels = 0;  // of the MLP, or of each expert; 0: all
  // Takes the teacher through the dropped layers after this one, for which the MLP then stands in.
  std::function<absl::Status()> pass_dropped = absl::OkStatus;
  std::function<void(int steps_done)> progress = [](int /*steps_done*/) {};
};

// Quantizes a layer's matrices in the order of their use, each on the outputs of those that are
// already quantized, and takes the streams past the layer.
absl::Status FitLayer(const FitContext& context, const LayerTask& task, HostModules& layer,
                      Streams& streams);

}  // namespace bitsift::quantizer
