// Granite: Llama with a factor on the embedding, the scores, each block and the logits. Granite
// 4 has Mamba-2 in most layers.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/model/families/config/recurrent_config.h"
#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder GraniteMoe() {
  Decoder decoder = LlamaDecoder();
  decoder.keys.mlp_bias = {};
  decoder.keys.experts = {8, {"num_experts_per_tok", 2}, {"intermediate_size", 11008}};
  decoder.mixture.storage = MixtureSpec::Storage::kStacked;
  MixtureSpec::Names& names = decoder.mixture.names;
  names.router = "block_sparse_moe.router.layer";
  names.experts = "block_sparse_moe";
  names.stacked_input = "input_linear";
  names.stacked_output = "output_linear";
  return decoder;
}

absl::StatusOr<ModelSpec> ReadWithFactors(const Json& config, const Decoder& decoder) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, decoder));
  ASSIGN_OR_RETURN(model.embedding.scale, GetPositive(config, "embedding_multiplier", 1));
  ASSIGN_OR_RETURN(model.residual_scale, GetPositive(config, "residual_multiplier", 1));
  ASSIGN_OR_RETURN(const double divisor, GetPositive(config, "logits_scaling", 1));
  model.head.scale = 1 / static_cast<float>(divisor);
  ASSIGN_OR_RETURN(const double scale, GetPositive(config, "attention_multiplier", 1));
  for (AttentionSpec* attention : BlocksOf<AttentionSpec>(model))
    attention->scale = static_cast<float>(scale);
  return model;
}

absl::StatusOr<ModelSpec> ReadGranite(const Json& config) {
  return ReadWithFactors(config, LlamaDecoder());
}

absl::StatusOr<ModelSpec> ReadGraniteMoe(const Json& config) {
  return ReadWithFactors(config, GraniteMoe());
}

absl::StatusOr<Mamba2Spec> ReadGraniteMamba(const Json& config, int hidden_size) {
  Mamba2Keys keys = {.recurrence = {.heads = {"mamba_n_heads", 128},
                                    .key_heads = {"mamba_n_groups", 1},
                                    .key_size = {"mamba_d_state", 256},
                                    .value_size = {"mamba_d_head"}},
                     .taps = {"mamba_d_conv", 4},
                     .convolution_bias = {"mamba_conv_bias", true},
                     .bias = {"mamba_proj_bias", false}};
  // "mamba_d_head" is "auto", or else must agree with this.
  ASSIGN_OR_RETURN(const int heads, GetSize(config, keys.recurrence.heads, kMaxHeads));
  ASSIGN_OR_RETURN(const int expansion, GetSize(config, {"mamba_expand", 2}, kMaxHeads));
  Json sized = config;
  if (const Json* size = FindMember(config, "mamba_d_head"); size == nullptr || *size == "auto")
    sized["mamba_d_head"] = expansion * hidden_size / heads;
  return ReadMamba2(sized, keys,
                    {.norm = "input_layernorm",
                     .input = "mamba.in_proj",
                     .convolution = "mamba.conv1d",
                     .log_rates = "mamba.A_log",
                     .step_biases = "mamba.dt_bias",
                     .skips = "mamba.D",
                     .inner_norm = "mamba.norm",
                     .output = "mamba.out_proj"});
}

// Every layer has a shared MLP, with or without experts beside it.
absl::StatusOr<ModelSpec> ReadGraniteHybrid(const Json& config) {
  Decoder decoder = GraniteMoe();
  DecoderKeys& keys = decoder.keys;
  keys.mlp_size = keys.experts.shared_size = {"shared_intermediate_size", 1024};
  keys.window.has_recurrent_layers = true;
  decoder.mlp.names.input = {"shared_mlp.input_linear"};
  // Our own key, for the way in which a GGUF file stores gate and up.
  ASSIGN_OR_RETURN(const bool unfused, GetMember<bool>(config, "shared_mlp_unfused", false));
  if (unfused) decoder.mlp.names.input = {"shared_mlp.gate_proj", "shared_mlp.up_proj"};
  decoder.mlp.names.output = "shared_mlp.output_linear";
  decoder.mixture.shared = decoder.mlp;
  ASSIGN_OR_RETURN(keys.experts.count,
                   GetUnlessOff(config, Setting<int64_t>{"num_local_experts", keys.experts.count}));
  ASSIGN_OR_RETURN(const std::string positions,
                   GetMember<std::string>(config, "position_embedding_type", "nope"));
  decoder.has_rope = positions == "rope";
  ASSIGN_OR_RETURN(ModelSpec model, ReadWithFactors(config, decoder));
  // The members that have no Mamba layer need not have its sizes right.
  const Json* types = FindMember(config, "layer_types");
  const auto is_recurrent = [](const Json& type) {
    return IsRecurrentType(type.get<std::string>());
  };
  if (types != nullptr && std::none_of(types->begin(), types->end(), is_recurrent)) return model;
  ASSIGN_OR_RETURN(const Mamba2Spec mamba, ReadGraniteMamba(config, model.hidden_size));
  RETURN_IF_ERROR(AddRecurrentBlocks(config, mamba, [](int /*layer*/) { return true; }, model));
  return model;
}

}  // namespace

std::vector<Family> GraniteFamilies() {
  return {{"granite", ReadGranite},
          {"granitemoe", ReadGraniteMoe},
          {"granitemoehybrid", ReadGraniteHybrid}};
}

}  // namespace bitsift::model
