// Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention with no RoPE, an MLP or
// experts. No MLP has a gate.

#include <nlohmann/json.hpp>
#include <string>

#include "server/model/families/config/recurrent_config.h"
#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

constexpr std::string_view kPattern = "hybrid_override_pattern";
constexpr std::string_view kBlockTypes = "layers_block_type";

// A letter for each layer, as in kPattern.
absl::StatusOr<std::string> ReadPattern(const Json& config) {
  const Json* types = FindMember(config, kBlockTypes);
  if (types == nullptr) return GetMember<std::string>(config, kPattern);
  if (!types->is_array()) return Invalid("\"%s\" must be a list", kBlockTypes);
  std::string pattern;
  for (const Json& type : *types) {
    const char letter = type == "linear_attention" || type == "mamba"     ? 'M'
                        : type == "full_attention" || type == "attention" ? '*'
                        : type == "mlp"                                   ? '-'
                        : type == "moe"                                   ? 'E'
                                                                          : '\0';
    if (letter == '\0') {
      return Unsupported("\"%s\" has %.60s: expected linear_attention, full_attention, mlp or moe",
                         kBlockTypes, type.dump());
    }
    pattern += letter;
  }
  return pattern;
}

Decoder Nemotron(const Json& config, int layers) {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.layers = {.fallback = layers};
  keys.kv_heads.fallback = 8;
  keys.head_size = {config.contains("head_dim") ? "head_dim" : "attention_head_dim", 128};
  keys.mlp_size.fallback = 21504;
  keys.context.fallback = 4096;
  keys.norm_epsilon = {"layer_norm_epsilon", 1e-5};
  keys.activation = {"mlp_hidden_act", "relu2"};
  keys.qkv_bias = keys.attention_output_bias = keys.mlp_bias = {};
  keys.unsupported = {"attention_bias", "mlp_bias", "sliding_window", "layer_types"};
  keys.expected = R"({"mamba_hidden_act": "silu"})";
  decoder.has_rope = false;
  decoder.model.embedding.names.tokens = "embeddings";
  decoder.model.head.names.norm = "norm_f";
  CheckpointNames& names = decoder.model.checkpoint;
  names.body = "backbone.";
  names.other_parts = {"mtp."};
  names.aliases = {{"model.", names.body}};
  decoder.attention.names = {.norm = "norm",
                             .qkv = {"mixer.q_proj", "mixer.k_proj", "mixer.v_proj"},
                             .output = "mixer.o_proj"};
  decoder.mlp = {
      .names = {.norm = "norm", .input = {"mixer.up_proj"}, .output = "mixer.down_proj"}};
  return decoder;
}

absl::StatusOr<BlockSpec> ReadNemotronMamba(const Json& config) {
  // The first of each pair is the older name, and wins.
  const auto either = [&](std::string_view old_key, std::string_view key) {
    return config.contains(old_key) ? old_key : key;
  };
  return ReadMamba2(config,
                    {.recurrence = {.heads = {"mamba_num_heads", 128},
                                    .key_heads = {either("mamba_n_groups", "n_groups"), 8},
                                    .key_size = {"ssm_state_size", 128},
                                    .value_size = {"mamba_head_dim", 64}},
                     .taps = {either("mamba_d_conv", "conv_kernel"), 4},
                     .convolution_bias = {either("mamba_conv_bias", "use_conv_bias"), true},
                     .bias = {"use_bias", false}},
                    {.norm = "norm",
                     .input = "mixer.in_proj",
                     .convolution = "mixer.conv1d",
                     .log_rates = "mixer.A_log",
                     .step_biases = "mixer.dt_bias",
                     .skips = "mixer.D",
                     .inner_norm = "mixer.norm",
                     .output = "mixer.out_proj"});
}

absl::StatusOr<BlockSpec> ReadNemotronMixture(const Json& config, Activation activation) {
  MixtureSpec mixture{.activation = activation,
                      .gated = false,
                      .scoring = Scoring::kSigmoid,
                      .selection_bias = true,
                      .shared = MlpSpec{.names = {.input = {"mixer.shared_experts.up_proj"},
                                                  .output = "mixer.shared_experts.down_proj"}},
                      .names = {.norm = "norm",
                                .router = "mixer.gate",
                                .experts = "mixer.experts",
                                .input = {"up_proj"},
                                .output = "down_proj",
                                .stacked_input = "up_proj",
                                .selection_bias = "mixer.gate.e_score_correction_bias",
                                .latent_input = "mixer.fc1_latent_proj",
                                .latent_output = "mixer.fc2_latent_proj"}};
  if (FindMember(config, "moe_latent_size") != nullptr) {
    ASSIGN_OR_RETURN(mixture.latent_size, GetSize(config, {"moe_latent_size"}, kMaxWidth));
  }
  return ReadMixture(config,
                     {.count = 8,
                      .choices = {"num_experts_per_tok", 2},
                      .size = {"moe_intermediate_size", 7688},
                      .renormalize = {"norm_topk_prob", true},
                      .scale = {"routed_scaling_factor", 1},
                      .groups = {"n_group", 1},
                      .chosen_groups = {"topk_group", 1},
                      .shared_size = {"moe_shared_expert_intermediate_size", 7688}},
                     mixture);
}

absl::StatusOr<ModelSpec> ReadNemotron(const Json& config) {
  ASSIGN_OR_RETURN(const std::string pattern, ReadPattern(config));
  if (pattern.size() > kMaxLayers || pattern.find_first_not_of("M*-E") != std::string::npos ||
      pattern.find_first_of("M*") == std::string::npos) {
    return Invalid("\"%s\" must have up to %d of M, *, - and E, and an M or a * among them",
                   kPattern, kMaxLayers);
  }
  ASSIGN_OR_RETURN(ModelSpec model,
                   ReadDecoder(config, Nemotron(config, static_cast<int>(pattern.size()))));
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    std::vector<BlockSpec>& blocks = model.layers[layer].blocks;
    absl::StatusOr<BlockSpec> block = blocks[pattern[layer] == '*' ? 0 : 1];
    if (pattern[layer] == 'M') block = ReadNemotronMamba(config);
    if (pattern[layer] == 'E')
      block = ReadNemotronMixture(config, std::get<MlpSpec>(blocks[1]).activation);
    RETURN_IF_ERROR(block.status());
    blocks = {*block};
  }
  model.prunable.layers = "num_hidden_layers";
  model.prunable.expert_size = "moe_intermediate_size";
  model.prunable.shared_expert_size = "moe_shared_expert_intermediate_size";
  return model;
}

}  // namespace

std::vector<Family> NemotronFamilies() { return {{"nemotron_h", ReadNemotron}}; }

}  // namespace bitsift::model
