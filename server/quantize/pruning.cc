#include "server/quantize/pruning.h"

#include <algorithm>
#include <cmath>

namespace bitsift::quantizer {
namespace {

// Whole tiles of the kernels, where a tile is a small step.
int PrunedSize(int size, double share) {
  const int step = size >= 1024 ? 64 : size >= 256 ? 16 : 1;
  const int kept = static_cast<int>(std::lround(size * (1 - share) / step)) * step;
  return std::clamp(kept, step, size);
}

// config.json states the first of these sizes, and the others stay multiples of it.
void PruneTogether(const std::vector<int*>& sizes, double share) {
  if (sizes.empty()) return;
  const int stated = *sizes[0];
  for (int* size : sizes) *size = *size / stated * PrunedSize(stated, share);
}

}  // namespace

model::ModelSpec PrunedSpec(model::ModelSpec spec, double share) {
  if (share == 0) return spec;
  std::vector<int*> mlps;
  std::vector<int*> experts;
  std::vector<int*> shared;
  for (model::MlpSpec* mlp : model::BlocksOf<model::MlpSpec>(spec)) mlps.push_back(&mlp->size);
  for (model::MixtureSpec* mixture : model::BlocksOf<model::MixtureSpec>(spec)) {
    experts.push_back(&mixture->size);
    if (mixture->shared)
      (spec.prunable.shared_expert_size.empty() ? experts : shared)
          .push_back(&mixture->shared->size);
  }
  for (const std::vector<int*>& sizes : {mlps, experts, shared}) PruneTogether(sizes, share);
  return spec;
}

model::ModelSpec KeepLayers(model::ModelSpec spec, const std::vector<int>& layers) {
  std::vector<model::LayerSpec> kept;
  kept.reserve(layers.size());
  for (const int layer : layers) kept.push_back(spec.layers[layer]);
  spec.layers = std::move(kept);
  return spec;
}

}  // namespace bitsift::quantizer
