// Blocks. Each kind of BlockSpec has up to three functions: one declares its modules, one any
// state, and one records its operations. Everything else is derived from those.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/model/blocks/block_state.h"
#include "server/model/blocks/pass.h"
#include "server/model/spec/modules.h"

namespace bitsift::model {

// A block on a device, as RecordOps takes it.
struct BlockData {
  std::span<const Projection> modules;  // in the order of ModulesOf
  StateView state;                      // its layer's
};

// The order of a mixture's modules. Those that it has no use for are empty.
enum MixtureModule {
  kRouter,  // with the shared expert's gate as a second matrix, and the selection bias or factors
  kExpertInputs,
  kExpertOutputs,
  kSharedInput,
  kSharedOutput,
  kLatentDown,
  kLatentUp,
  kMixtureNorm,  // of the sum, in a sandwich
  kMixtureModules
};

// Likewise, of latent attention's.
enum LatentModule {
  kLatentInputs,  // the queries or their latent, and then the cached latent with the rotary key
  kQueryExpansion,
  kKeyExpansion,  // with the cached latent's norm
  kValueExpansion,
  kLatentOutput,
  kLatentModules
};

// Of the kinds that have none.
std::optional<BlockState> StateOf(const auto& /*block*/) { return std::nullopt; }

std::vector<ModuleSpec> ModulesOf(const AttentionSpec& attention, const ModuleBuilder& builder);
std::optional<BlockState> StateOf(const AttentionSpec& attention);
void RecordOps(const AttentionSpec& attention, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const LatentAttentionSpec& attention,
                                  const ModuleBuilder& builder);
std::optional<BlockState> StateOf(const LatentAttentionSpec& attention);
void RecordOps(const LatentAttentionSpec& attention, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const DeltaNetSpec& net, const ModuleBuilder& builder);
std::optional<BlockState> StateOf(const DeltaNetSpec& net);
void RecordOps(const DeltaNetSpec& net, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const Mamba2Spec& mamba, const ModuleBuilder& builder);
std::optional<BlockState> StateOf(const Mamba2Spec& mamba);
void RecordOps(const Mamba2Spec& mamba, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const ShortConvSpec& conv, const ModuleBuilder& builder);
std::optional<BlockState> StateOf(const ShortConvSpec& conv);
void RecordOps(const ShortConvSpec& conv, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const MlpSpec& mlp, const ModuleBuilder& builder);
void RecordOps(const MlpSpec& mlp, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const MixtureSpec& mixture, const ModuleBuilder& builder);
void RecordOps(const MixtureSpec& mixture, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const PerLayerInputSpec& input, const ModuleBuilder& builder);
void RecordOps(const PerLayerInputSpec& input, const BlockData& data, Pass& pass);

std::vector<ModuleSpec> ModulesOf(const ScaleSpec& scale, const ModuleBuilder& builder);
void RecordOps(const ScaleSpec& scale, const BlockData& data, Pass& pass);

// Two parts of a mixture, for the quantizer and the cache of experts.
Routes RecordRouter(const MixtureSpec& mixture, const Projection& router, Pass& pass);
ExpertWeights ExpertsIn(std::span<const Projection> mixture_modules);

}  // namespace bitsift::model
