// A layer's modules, state and operations: those of its blocks, in order.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/model/blocks/blocks.h"

namespace bitsift::model {

// Where one block's modules are among its layer's, by their roles. If it has several readers or
// writers, these are the first.
struct BlockModules {
  int first = 0;
  int count = 0;
  int reader = 0;
  int writer = 0;
  std::optional<int> router;

  // The module whose norm the block reads the residual stream through.
  int normed() const { return router.value_or(reader); }
};

template <typename Module>
struct LayerOf {
  std::vector<Module> modules;
  std::vector<BlockModules> blocks;

  std::span<const Module> ModulesOfBlock(size_t block) const {
    return std::span(modules).subspan(blocks[block].first, blocks[block].count);
  }
};

using LayerLayout = LayerOf<ModuleSpec>;
using LayerWeights = LayerOf<Projection>;

LayerLayout DescribeLayer(const ModelSpec& model, int layer);

// Of each block that has state, in the order of the forward pass.
std::vector<BlockState> DescribeState(const ModelSpec& model);

// The layer whose state this one uses: itself, unless it reads an earlier one's keys and values.
int StateLayerOf(const ModelSpec& model, int layer);

void RecordBlock(const BlockSpec& block, const BlockData& data, Pass& pass);
void RecordLayer(const LayerSpec& layer, const LayerWeights& weights, const StateView& state,
                 Pass& pass);

}  // namespace bitsift::model
