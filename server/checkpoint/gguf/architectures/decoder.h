// What the architectures of several lineages share.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/gguf/architectures/architectures.h"
#include "server/checkpoint/gguf/architectures/rope.h"
#include "server/checkpoint/gguf/architectures/settings.h"

namespace bitsift::checkpoint {

// The values of "expert_gating_func".
inline constexpr int kGgufSoftmax = 1;
inline constexpr int kGgufSigmoid = 2;

// Llama's keys and modules, from which most architectures start.
GgufArchitecture GgufDecoder(std::string_view name, std::string_view model_type);

// Experts under their most usual names. `count` is the member of config.json for their number.
void AddGgufExperts(GgufArchitecture& architecture, std::string_view count);
// The two usual ways to name a shared expert.
inline const GgufNameMap kGgufSharedExpert = {{"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
                                              {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
                                              {"ffn_down_shexp", "mlp.shared_expert.down_proj"}};
inline const GgufNameMap kGgufSharedExperts = {{"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
                                               {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
                                               {"ffn_down_shexp", "mlp.shared_experts.down_proj"}};
// Mixtral's names for its router and experts.
void UseMixtralNames(GgufArchitecture& architecture);
// Gemma's names for the norms on both sides of each block.
void UseSandwichNames(GgufArchitecture& architecture);

// "head_dim", which must be the same for keys and values, and any missing "num_key_value_heads".
absl::Status AddGgufHeads(GgufSettings& settings, Json& config);

// "layer_types". Unless the file says otherwise, the last of each `period` layers has full
// attention, or with `full_first` the first, and the others have any "sliding_window".
absl::Status AddGgufWindows(GgufSettings& settings, Json& config, int64_t period,
                            bool full_first = false);

// Gives this type, in "layer_types", to each layer that has no KV heads.
absl::Status AddGgufRecurrentLayers(GgufSettings& settings, Json& config, std::string_view type);

// The size of the values of one head of DeltaNet or Mamba-2.
absl::StatusOr<int64_t> ReadGgufStateHeadSize(GgufSettings& settings);

// For what the converter's --fuse-qkv makes.
absl::StatusOr<GgufFusedTensor::Parts> SplitGgufQkv(const GgufFusedTensor& fused);

}  // namespace bitsift::checkpoint
