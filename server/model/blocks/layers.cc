#include "server/model/blocks/layers.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace bitsift::model {
namespace {

std::optional<BlockState> StateOfBlock(const BlockSpec& block) {
  return std::visit([](const auto& spec) { return StateOf(spec); }, block);
}

}  // namespace

LayerLayout DescribeLayer(const ModelSpec& model, int layer) {
  const CheckpointNames& names = model.checkpoint;
  const ModuleBuilder builder(model, absl::StrFormat("%s%s.%d.", names.body, names.layers, layer),
                              model.layers[layer].wiring);
  const auto declare = [&](const auto& spec) { return ModulesOf(spec, builder); };
  LayerLayout layout;
  for (const BlockSpec& block : model.layers[layer].blocks) {
    BlockModules place{.first = static_cast<int>(layout.modules.size())};
    for (ModuleSpec& module : std::visit(declare, block)) {
      const int index = place.first + place.count++;
      if (module.role == ModuleRole::kReadsResidual) place.reader = index;
      if (module.role == ModuleRole::kWritesResidual) place.writer = index;
      if (module.role == ModuleRole::kRouter) place.router = index;
      layout.modules.push_back(std::move(module));
    }
    // The quantizer would leave a second reader or writer out of its rotation.
    for (const ModuleRole role : {ModuleRole::kReadsResidual, ModuleRole::kWritesResidual})
      CHECK(std::ranges::count(std::span(layout.modules).last(place.count), role,
                               &ModuleSpec::role) == 1);
    layout.blocks.push_back(place);
  }
  return layout;
}

std::vector<BlockState> DescribeState(const ModelSpec& model) {
  std::vector<BlockState> states;
  for (const LayerSpec& layer : model.layers) {
    for (const BlockSpec& block : layer.blocks) {
      if (const std::optional<BlockState> state = StateOfBlock(block)) states.push_back(*state);
    }
  }
  return states;
}

void RecordBlock(const BlockSpec& block, std::span<const Projection> modules, NextState next_state,
                 Pass& pass) {
  const BlockData data{modules, StateOfBlock(block) ? next_state() : StateView{}};
  std::visit([&](const auto& spec) { RecordOps(spec, data, pass); }, block);
  pass.EndBlock();
}

void RecordLayer(const LayerSpec& layer, const LayerWeights& weights, NextState next_state,
                 Pass& pass) {
  pass.BeginLayer(layer.wiring);
  for (size_t block = 0; block < layer.blocks.size(); ++block)
    RecordBlock(layer.blocks[block], weights.ModulesOfBlock(block), next_state, pass);
  pass.EndLayer();
}

}  // namespace bitsift::model
