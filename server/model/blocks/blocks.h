// Blocks. Each kind of BlockSpec has three functions, in a file of its own: one declares its
// modules, one its state, and one records its operations. Everything else is derived from those.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/model/blocks/pass.h"
#include "server/model/spec/modules.h"

namespace bitsift::model {

// A block on a device, as RecordOps takes it.
struct BlockData {
  std::span<const Projection> modules;  // in the order of ModulesOf
  StateView state;                      // only if the block has a StateOf
};

std::vector<ModuleSpec> ModulesOf(const AttentionSpec& attention, const ModuleBuilder& builder);
std::optional<BlockState> StateOf(const AttentionSpec& attention);
void RecordOps(const AttentionSpec& attention, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const MlpSpec& mlp, const ModuleBuilder& builder);
inline std::optional<BlockState> StateOf(const MlpSpec& /*mlp*/) { return std::nullopt; }
void RecordOps(const MlpSpec& mlp, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const MixtureSpec& mixture, const ModuleBuilder& builder);
inline std::optional<BlockState> StateOf(const MixtureSpec& /*mixture*/) { return std::nullopt; }
void RecordOps(const MixtureSpec& mixture, const BlockData& data, Pass& pass);

// Two parts of a mixture, for the quantizer and the cache of experts.
Routes RecordRouter(const MixtureSpec& mixture, const Projection& router, Pass& pass);
ExpertWeights ExpertsIn(std::span<const Projection> mixture_modules);

}  // namespace bitsift::model
