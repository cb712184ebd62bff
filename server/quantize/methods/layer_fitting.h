#pragma once

#include <functional>

#include "server/quantize/methods/module_fitting.h"

namespace bitsift::quantizer {

struct LayerTask {
  static constexpr int kSteps = 4;  // for progress

  int index = 0;  // in the original model
  // Takes the teacher through the dropped layers after this one, for which its last block stands
  // in.
  std::function<absl::Status()> pass_dropped = absl::OkStatus;
  std::function<void(int steps_done)> progress = [](int /*steps_done*/) {};
};

// Quantizes a layer's matrices in the order of their use, each on the outputs of those that are
// already quantized, and takes the streams past the layer.
absl::Status FitLayer(const FitContext& context, const LayerTask& task, HostModules& layer,
                      Streams& streams);

// The most floats that FitLayer's streams hold for each token of the calibration text.
int64_t CalibrationFloats(const model::ModelSpec& spec, bool distills);

}  // namespace bitsift::quantizer
