#include "server/model/blocks/layers.h"

namespace bitsift::model {

int64_t BlockState::PageBytes(const Backend& backend, KvType type) const {
  if (const auto* heads = std::get_if<AttentionShape>(&shape))
    return backend.KvPageBytes({heads->heads, heads->kv_heads, heads->head_size, type});
  if (!std::holds_alternative<LatentShape>(shape)) return 0;
  LatentShape latent = std::get<LatentShape>(shape);
  latent.kv_type = LatentKvType(type);
  return backend.LatentPageBytes(latent);
}

LayerLayout DescribeLayer(const ModelSpec& model, int layer) {
  const ModuleBuilder builder(model, model.checkpoint.LayerPrefix(layer),
                              model.layers[layer].wiring);
  const auto declare = [&](const auto& spec) { return ModulesOf(spec, builder); };
  LayerLayout layout;
  for (const BlockSpec& block : model.layers[layer].blocks) {
    BlockModules place{.first = static_cast<int>(layout.modules.size())};
    for (ModuleSpec& module : std::visit(declare, block)) {
      layout.modules.push_back(std::move(module));
      ++place.count;
    }
    for (int index = place.first + place.count - 1; index >= place.first; --index) {
      const ModuleRole role = layout.modules[index].role;
      if (role == ModuleRole::kReadsResidual) place.reader = index;
      if (role == ModuleRole::kWritesResidual) place.writer = index;
      if (role == ModuleRole::kRouter) place.router = index;
    }
    layout.blocks.push_back(place);
  }
  return layout;
}

std::vector<BlockState> DescribeState(const ModelSpec& model) {
  std::vector<BlockState> states;
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    for (const BlockSpec& block : model.layers[layer].blocks) {
      const auto state = std::visit([](const auto& spec) { return StateOf(spec); }, block);
      if (!state) continue;
      DCHECK(states.empty() || states.back().layer < layer);
      states.emplace_back(*state).layer = layer;
    }
  }
  return states;
}

int StateLayerOf(const ModelSpec& model, int layer) {
  const AttentionSpec* attention = FindBlock<AttentionSpec>(model.layers[layer]);
  return attention != nullptr ? attention->kv_layer.value_or(layer) : layer;
}

void RecordBlock(const BlockSpec& block, const BlockData& data, Pass& pass) {
  std::visit([&](const auto& spec) { RecordOps(spec, data, pass); }, block);
  pass.EndBlock();
}

void RecordLayer(const LayerSpec& layer, const LayerWeights& weights, const StateView& state,
                 Pass& pass) {
  pass.BeginLayer(layer.wiring);
  for (size_t block = 0; block < layer.blocks.size(); ++block)
    RecordBlock(layer.blocks[block], {weights.ModulesOfBlock(block), state}, pass);
  pass.EndLayer();
}

}  // namespace bitsift::model
