#include "server/model/blocks/model_weights.h"

namespace bitsift::model {
namespace {

LayerWeights AssembleLayer(const ModelSpec& model, int layer, const TensorLoaders& load) {
  const LayerLayout layout = DescribeLayer(model, layer);
  LayerWeights weights{.blocks = layout.blocks};
  for (const ModuleSpec& module : layout.modules)
    weights.modules.push_back(AssembleModule(model.norm, module, load));
  return weights;
}

}  // namespace

ModelWeights AssembleWeights(const ModelSpec& model, const TensorLoaders& load) {
  const std::vector<ModuleSpec> layout = DescribeEnds(model);
  std::vector<Projection> ends(layout.size());
  ModelWeights weights;
  for (const EndModule early :
       {kTokenTable, kPositionTable, kPerLayerTable, kPerLayerProjection, kJoin})
    ends[early] = AssembleModule(model.norm, layout[early], load);
  for (int layer = 0; layer < model.layer_count(); ++layer)
    weights.layers.push_back(AssembleLayer(model, layer, load));
  for (const EndModule reader : {kHeadMixer, kLmHead})
    ends[reader] = AssembleModule(model.norm, layout[reader], load);
  weights.ends = EndWeights::Of(model, ends);
  return weights;
}

std::vector<TensorSpec> ListTensors(const ModelSpec& model) {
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
  AssembleWeights(model, {list_stack, list_vectors});
  return specs;
}

}  // namespace bitsift::model
