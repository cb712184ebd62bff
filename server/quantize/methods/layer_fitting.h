#pragma once

#include <functional>

#include "server/quantize/methods/module_fitting.h"

namespace bitsift::quantizer {

// The hidden channels that pruning `share` of them leaves: whole tiles of the kernels, where a tile
// is a small step.
int PrunedSize(int size, double share);

struct LayerTask {
  static constexpr int kSteps = 4;  // for progress: two for each block

  // Of an MLP or an expert that has `size`. 0 stands for all.
  int64_t KeptChannels(int size) const {
    return pruned_share > 0 ? PrunedSize(size, pruned_share) : 0;
  }

  int index = 0;  // in the original model
  double pruned_share = 0;
  // Takes the teacher through the dropped layers after this one, for which the MLP then stands in.
  std::function<absl::Status()> pass_dropped = absl::OkStatus;
  std::function<void(int steps_done)> progress = [](int /*steps_done*/) {};
};

// Quantizes a layer's matrices in the order of their use, each on the outputs of those that are
// already quantized, and takes the streams past the layer.
absl::Status FitLayer(const FitContext& context, const LayerTask& task, HostModules& layer,
                      Streams& streams);

}  // namespace bitsift::quantizer
