#include "server/model/spec/tensors.h"

namespace bitsift {

LayerWeights AssembleLayer(std::span<const Projection> modules) {
  LayerWeights layer{.qkv = modules[slot::kQkv],
                     .query_norm = modules[slot::kQueryNorm].norm,
                     .key_norm = modules[slot::kKeyNorm].norm,
                     .attention_output = modules[slot::kAttentionOutput],
                     .router = modules[slot::kRouter]};
  const Projection& input = modules[slot::kMlpInput];
  const Projection& output = modules[slot::kMlpOutput];
  if (layer.router.matrices.empty()) {
    layer.mlp_input = input;
    layer.mlp_output = output;
  } else {
    layer.experts = {input.matrices[0], input.matrices[1], output.matrices[0]};
  }
  return layer;
}

ModelWeights AssembleWeights(const ModelConfig& config, const TensorLoaders& load) {
  const std::vector<ModuleLayout> ends = DescribeEnds(config);
  ModelWeights weights{.embedding = load.stack(ends[slot::kEmbedding].stacks[0])};
  for (const StackLayout& positions : ends[slot::kPositions].stacks)
    weights.positions = load.stack(positions);
  for (int layer = 0; layer < config.layers; ++layer) {
    std::vector<Projection> modules;
    for (const ModuleLayout& module : DescribeLayer(config, layer))
      modules.push_back(AssembleModule(config, module, load));
    weights.layers.push_back(AssembleLayer(modules));
  }
  weights.head_mixer = AssembleModule(config, ends[slot::kHeadMixer], load);
  weights.head = AssembleModule(config, ends[slot::kHead], load);
  if (config.tied_head) weights.head.matrices = {weights.embedding};
  return weights;
}

std::vector<TensorSpec> ListTensors(const ModelConfig& config) {
  std::vector<TensorSpec> specs;
  const auto list_stack = [&](std::span<const TensorPart> parts) {
    for (const TensorPart& part : parts) {
      if (part.first_row == 0) specs.push_back(part.tensor);
    }
    return nullptr;
  };
  const auto list_vectors = [&](std::span<const TensorSpec> vectors) {
    specs.insert(specs.end(), vectors.begin(), vectors.end());
    return nullptr;
  };
  AssembleWeights(config, {list_stack, list_vectors});
  return specs;
}

}  // namespace bitsift
