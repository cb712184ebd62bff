// Gemma 4. Its full layers have larger heads than those with a window, its last layers may read the
// KV cache of earlier ones, and its small models have an embedding for each layer.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

constexpr std::string_view kOverrides = "per_layer_config";

Decoder Gemma4() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.vocabulary.fallback = 262144;
  keys.kv_heads.fallback = 4;
  keys.head_size.fallback = 256;
  keys.mlp_size.fallback = 9216;
  keys.context.fallback = 131072;
  keys.activation = {"hidden_activation", "gelu_pytorch_tanh"};
  keys.tied_head.fallback = true;
  keys.mlp_bias = {};
  keys.window = {.size = {"sliding_window", 512}, .period = {.fallback = 6}};
  keys.rope.window_base = keys.rope.base;
  keys.rope.defaults = R"({"sliding_attention": {"rope_theta": 1e4}, "full_attention":
      {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}})";
  UseSandwichNorms(decoder);
  decoder.model.embedding.names = {.tokens = "embed_tokens",
                                   .per_layer_tokens = "embed_tokens_per_layer",
                                   .per_layer_projection = "per_layer_model_projection",
                                   .per_layer_norm = "per_layer_projection_norm"};
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  decoder.attention.value_norm = true;
  return decoder;
}

void AddExperts(Decoder& decoder) {
  decoder.keys.experts = {
      .count = 128, .choices = {"top_k_experts"}, .size = {"moe_intermediate_size"}};
  MixtureSpec& mixture = decoder.mixture;
  mixture.storage = MixtureSpec::Storage::kStacked;
  mixture.factors = true;
  mixture.names = {.norm = "pre_feedforward_layernorm_2",
                   .router = "router.proj",
                   .experts = "experts",
                   .input = {"gate_proj", "up_proj"},
                   .output = "down_proj",
                   .factors = "router.per_expert_scale",
                   .router_norm = "router.scale",
                   .experts_norm = "post_feedforward_layernorm_2",
                   .output_norm = "post_feedforward_layernorm"};
}

// The settings of the full layers that differ from the others', under their usual keys.
absl::StatusOr<Json> FullLayerSettings(const Json& config, const ModelSpec& model) {
  const Json* overrides = FindMember(config, kOverrides);
  if (overrides == nullptr) {
    Json settings = {{"head_dim", 512}};
    if (const Json* size = FindMember(config, "global_head_dim")) settings["head_dim"] = *size;
    const Json* heads = FindMember(config, "num_global_key_value_heads");
    ASSIGN_OR_RETURN(const bool has_own, GetMember<bool>(config, "attention_k_eq_v", false));
    if (heads != nullptr && has_own) settings["num_key_value_heads"] = *heads;
    return settings;
  }
  absl::Status refusal = Unsupported(
      R"("%s" may only give all the full layers one "head_dim" and "num_key_value_heads")",
      kOverrides);
  if (!overrides->is_object()) return refusal;
  std::vector<Json> layers(model.layers.size(), Json::object());
  for (const auto& [key, settings] : overrides->items()) {
    size_t layer = 0;
    if (!absl::SimpleAtoi(key, &layer) || layer >= layers.size() || !settings.is_object() ||
        settings.size() != settings.count("head_dim") + settings.count("num_key_value_heads")) {
      return refusal;
    }
    layers[layer] = settings;
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const bool has_window = FindBlock<AttentionSpec>(model.layers[i])->window > 0;
    if (layers[i] != (has_window ? Json::object() : layers.back())) return refusal;
  }
  return layers.back();
}

absl::Status ReadFullLayers(const Json& config, const RopeKeys& rope_keys, ModelSpec& model) {
  // `transformers` makes the last layer a full one, whatever the list says.
  AttentionSpec& last = *FindBlock<AttentionSpec>(model.layers.back());
  last.window = 0;
  last.rope = 0;
  ASSIGN_OR_RETURN(const Json settings, FullLayerSettings(config, model));
  ASSIGN_OR_RETURN(const int size, GetMultiple(settings, {"head_dim", last.head_size},
                                               kHeadSizeQuantum, kMaxHeadSize));
  ASSIGN_OR_RETURN(const int kv_heads,
                   GetSize(settings, {"num_key_value_heads", last.kv_heads}, last.heads));
  if (last.heads % kv_heads != 0)
    return Invalid("%d attention heads cannot share %d key-value heads evenly", last.heads,
                   kv_heads);
  ASSIGN_OR_RETURN(const bool from_keys, GetMember<bool>(config, "attention_k_eq_v", false));
  ASSIGN_OR_RETURN(const std::vector<Rope> ropes,
                   ReadRopes(config, rope_keys, size, model.context));
  model.ropes[0] = ropes[0];
  for (AttentionSpec* attention : BlocksOf<AttentionSpec>(model)) {
    attention->scale = 1;
    if (attention->window > 0) continue;
    attention->head_size = size;
    attention->kv_heads = kv_heads;
    attention->values_from_keys = from_keys;
  }
  return absl::OkStatus();
}

// Each of the last layers reads the cache of the last layer of its kind before them.
absl::Status ReadSharedLayers(const Json& config, ModelSpec& model) {
  constexpr std::string_view kCount = "num_kv_shared_layers";
  ASSIGN_OR_RETURN(const int64_t count, GetUnlessOff(config, Setting<int64_t>{kCount}));
  ASSIGN_OR_RETURN(const bool doubles, GetMember<bool>(config, "use_double_wide_mlp", false));
  const std::vector<AttentionSpec*> attentions = BlocksOf<AttentionSpec>(model);
  const auto first = static_cast<int>(std::max<int64_t>(model.layer_count() - count, 0));
  for (int layer = first; layer < model.layer_count(); ++layer) {
    AttentionSpec& attention = *attentions[layer];
    for (int earlier = 0; earlier < first; ++earlier) {
      if (attentions[earlier]->window == attention.window) attention.kv_layer = earlier;
    }
    if (!attention.kv_layer)
      return Invalid("\"%s\" leaves layer %d no earlier layer of its kind", kCount, layer);
    for (const char* name : {"k_proj", "v_proj", "k_norm"})
      model.checkpoint.unused.push_back(absl::StrFormat("layers.%d.self_attn.%s.", layer, name));
    if (!doubles) continue;
    if (auto* mlp = FindBlock<MlpSpec>(model.layers[layer])) mlp->size *= 2;
    auto* mixture = FindBlock<MixtureSpec>(model.layers[layer]);
    if (mixture != nullptr) mixture->shared->size *= 2;
  }
  return absl::OkStatus();
}

absl::Status ReadPerLayerInputs(const Json& config, int64_t usual_size, Activation activation,
                                ModelSpec& model) {
  const Setting<int64_t> size = {"hidden_size_per_layer_input", usual_size};
  ASSIGN_OR_RETURN(const int64_t given, GetUnlessOff(config, size));
  if (given == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(model.embedding.per_layer_size,
                   GetSize(config, size, kMaxWidth / model.layer_count()));
  ASSIGN_OR_RETURN(const int64_t rows,
                   GetMember<int64_t>(config, "vocab_size_per_layer_input", 262144));
  if (rows != model.vocabulary)
    return Unsupported(R"("vocab_size_per_layer_input" must be equal to "vocab_size")");
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    model.layers[layer].blocks.emplace_back(
        PerLayerInputSpec{.index = layer,
                          .activation = activation,
                          .names = {.gate = "per_layer_input_gate",
                                    .output = "per_layer_projection",
                                    .output_norm = "post_per_layer_input_norm"}});
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelSpec> ReadAnyGemma4(const Json& config, Decoder decoder,
                                        int64_t usual_per_layer_size) {
  ASSIGN_OR_RETURN(const bool has_experts, GetMember<bool>(config, "enable_moe_block", false));
  if (has_experts) AddExperts(decoder);
  Json uniform = config;
  uniform.erase(std::string(kOverrides));
  // With this value, only the tokens of an image see later ones.
  if (uniform.value("use_bidirectional_attention", Json()) == "vision")
    uniform.erase("use_bidirectional_attention");
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(uniform, decoder));
  model.embedding.scale = static_cast<float>(std::sqrt(model.hidden_size));
  ASSIGN_OR_RETURN(model.head.cap,
                   GetUnlessOff(config, Setting<double>{"final_logit_softcapping"}));
  ASSIGN_OR_RETURN(const MlpSpec mlp, ReadMlp(config, decoder, model.hidden_size));
  for (MixtureSpec* mixture : BlocksOf<MixtureSpec>(model)) {
    mixture->logit_scale = 1 / std::sqrt(static_cast<float>(model.hidden_size));
    mixture->shared = mlp;  // the dense MLP runs beside the experts
    mixture->shared->names.output_norm = "post_feedforward_layernorm_1";
  }
  if (has_experts) model.prunable.shared_expert_size = model.prunable.mlp_size;
  RETURN_IF_ERROR(ReadFullLayers(config, decoder.keys.rope, model));
  RETURN_IF_ERROR(ReadSharedLayers(config, model));
  RETURN_IF_ERROR(ReadPerLayerInputs(config, usual_per_layer_size, mlp.activation, model));
  for (LayerSpec& layer : model.layers) layer.blocks.emplace_back(ScaleSpec{"layer_scalar"});
  return model;
}

absl::StatusOr<ModelSpec> ReadGemma4(const Json& config) {
  return ReadAnyGemma4(config, Gemma4(), 256);
}

absl::StatusOr<ModelSpec> ReadGemma4Unified(const Json& config) {
  Decoder decoder = Gemma4();
  decoder.keys.context.fallback = 262144;
  decoder.keys.window.size.fallback = 1024;
  return ReadAnyGemma4(config, decoder, 0);
}

}  // namespace

std::vector<Family> Gemma4Families() {
  return {{"gemma4_text", ReadGemma4}, {"gemma4_unified_text", ReadGemma4Unified}};
}

}  // namespace bitsift::model
