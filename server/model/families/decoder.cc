#include "server/model/families/decoder.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace bitsift::model {
namespace {

absl::Status RefuseUnsupported(const Json& json, const DecoderKeys& keys) {
  // Models add these to any family, for their own code or another server's to follow.
  std::vector<std::string_view> unsupported = {"dual_chunk_attention_config", "rope_interleaved",
                                               "use_bidirectional_attention"};
  unsupported.insert(unsupported.end(), keys.unsupported.begin(), keys.unsupported.end());
  for (const std::string_view key : unsupported) {
    const Json* value = FindMember(json, key);
    if (value != nullptr && *value != false) return Unsupported("\"%s\" is not supported", key);
  }
  ASSIGN_OR_RETURN(const bool causal, GetMember<bool>(json, "is_causal", true));
  if (!causal) return Unsupported("\"is_causal\": false is not supported");
  if (const Json* layers = FindMember(json, "per_layer_config");
      layers != nullptr && !layers->empty()) {
    return Unsupported("\"per_layer_config\" is not supported");
  }
  return ExpectMembers(json, keys.expected);
}

absl::Status ReadEnds(const Json& json, const DecoderKeys& keys, ModelSpec& model) {
  ASSIGN_OR_RETURN(model.vocabulary, GetSize(json, keys.vocabulary, kMaxVocabulary));
  ASSIGN_OR_RETURN(model.hidden_size, GetSize(json, keys.hidden_size, kMaxWidth));
  ASSIGN_OR_RETURN(model.context, GetSize(json, keys.context, kMaxContext));
  ASSIGN_OR_RETURN(model.head.tied, Get<bool>(json, keys.tied_head));
  ASSIGN_OR_RETURN(const double epsilon, Get<double>(json, keys.norm_epsilon));
  if (epsilon < 0 || epsilon > 1) {
    return Invalid("\"%s\" must be from 0 to 1, but is %g", keys.norm_epsilon.key, epsilon);
  }
  model.norm.epsilon = static_cast<float>(epsilon);
  return absl::OkStatus();
}

absl::StatusOr<AttentionSpec> ReadAttention(const Json& json, const Decoder& decoder, int hidden) {
  const DecoderKeys& keys = decoder.keys;
  AttentionSpec attention = decoder.attention;
  ASSIGN_OR_RETURN(attention.heads, GetSize(json, keys.heads, kMaxHeads));
  ASSIGN_OR_RETURN(attention.kv_heads, GetSize(json, keys.kv_heads, kMaxHeads, attention.heads));
  ASSIGN_OR_RETURN(attention.head_size,
                   GetSize(json, keys.head_size, kMaxWidth, hidden / attention.heads));
  if (attention.heads % attention.kv_heads != 0) {
    return Invalid("%d attention heads cannot share %d key-value heads evenly", attention.heads,
                   attention.kv_heads);
  }
  if (attention.head_size == 0 || attention.head_size % kHeadSizeQuantum != 0 ||
      attention.head_size > kMaxHeadSize) {
    return Unsupported("a head's size must be a multiple of %d up to %d, but is %d",
                       kHeadSizeQuantum, kMaxHeadSize, attention.head_size);
  }
  attention.scale = static_cast<float>(1 / std::sqrt(attention.head_size));
  ASSIGN_OR_RETURN(attention.qkv_bias, Get<bool>(json, keys.qkv_bias));
  ASSIGN_OR_RETURN(attention.output_bias, Get<bool>(json, keys.attention_output_bias));
  return attention;
}

absl::StatusOr<Activation> ReadActivation(const Json& json, const DecoderKeys& keys) {
  ASSIGN_OR_RETURN(const std::string name, Get<std::string>(json, keys.activation));
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "relu2") return Activation::kReluSquared;
  if (name == "gelu" || name == "gelu_python") return Activation::kGelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    return Activation::kGeluTanh;
  }
  return Unsupported(
      "the activation \"%s\" is not supported: expected silu, gelu, gelu_new or relu2", name);
}

// Each layer's second block: experts where the keys call for them, and otherwise an MLP.
absl::StatusOr<std::vector<BlockSpec>> ReadFeedForward(const Json& json, const Decoder& decoder,
                                                       int hidden, int layers) {
  ASSIGN_OR_RETURN(const MlpSpec mlp, ReadMlp(json, decoder, hidden));
  std::vector<BlockSpec> blocks(layers, mlp);
  const ExpertKeys& keys = decoder.keys.experts;
  if (keys.count == 0) return blocks;

  MixtureSpec mixture = decoder.mixture;
  if (mixture.activation == Activation::kNone) mixture.activation = mlp.activation;
  ASSIGN_OR_RETURN(mixture, ReadMixture(json, keys, mixture));
  ASSIGN_OR_RETURN(const std::vector<bool> sparse, ReadSparseLayers(json, keys, layers));
  for (int layer = 0; layer < layers; ++layer) {
    if (sparse[layer]) blocks[layer] = mixture;
  }
  return blocks;
}

}  // namespace

absl::StatusOr<MlpSpec> ReadMlp(const Json& config, const Decoder& decoder, int hidden_size) {
  MlpSpec mlp = decoder.mlp;
  ASSIGN_OR_RETURN(mlp.size,
                   GetSize(config, decoder.keys.mlp_size, kMaxWidth, int64_t{4} * hidden_size));
  ASSIGN_OR_RETURN(mlp.activation, ReadActivation(config, decoder.keys));
  ASSIGN_OR_RETURN(mlp.bias, Get<bool>(config, decoder.keys.mlp_bias));
  return mlp;
}

absl::Status AddRecurrentBlocks(const Json& config, const BlockSpec& block,
                                absl::FunctionRef<bool(int layer)> usually_recurrent,
                                ModelSpec& model) {
  const auto usual_type = [&](int layer) -> std::string {
    return usually_recurrent(layer) ? "linear_attention" : "full_attention";
  };
  ASSIGN_OR_RETURN(
      const std::vector<std::string> types,
      GetForEachLayer<std::string>(config, "layer_types", model.layer_count(), usual_type));
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    if (IsRecurrentType(types[layer])) model.layers[layer].blocks[0] = block;
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelSpec> ReadDecoder(const Json& config, const Decoder& decoder) {
  const DecoderKeys& keys = decoder.keys;
  RETURN_IF_ERROR(RefuseUnsupported(config, keys));
  ModelSpec model = decoder.model;
  RETURN_IF_ERROR(ReadEnds(config, keys, model));
  ASSIGN_OR_RETURN(const int layers, GetSize(config, keys.layers, kMaxLayers));
  ASSIGN_OR_RETURN(AttentionSpec attention, ReadAttention(config, decoder, model.hidden_size));
  ASSIGN_OR_RETURN(const std::vector<BlockSpec> feed_forward,
                   ReadFeedForward(config, decoder, model.hidden_size, layers));
  ASSIGN_OR_RETURN(const std::vector<int> windows, ReadWindows(config, keys.window, layers));
  if (decoder.has_rope && !model.embedding.learned_positions) {
    ASSIGN_OR_RETURN(model.ropes, ReadRopes(config, keys.rope, attention.head_size, model.context));
    // Model cards tell people to add YaRN's settings, and to leave the context as it is.
    model.context = static_cast<int>(
        std::clamp<double>(model.ropes[0].stretched_context, model.context, kMaxContext));
  }
  for (int layer = 0; layer < layers; ++layer) {
    attention.window = windows[layer];
    if (!model.ropes.empty())
      attention.rope = model.ropes.size() > 1 && attention.window > 0 ? 1 : 0;
    model.layers.push_back({{attention, feed_forward[layer]}, decoder.wiring});
  }
  if (model.mtp) model.mtp->layer = model.layers.back();
  ASSIGN_OR_RETURN(const int64_t drafts, GetUnlessOff(config, keys.draft_layers));
  for (int64_t layer = layers; layer < layers + std::min(drafts, kMaxLayers); ++layer)
    model.checkpoint.unused.push_back(absl::StrFormat("%s.%d.", model.checkpoint.layers, layer));
  model.prunable = {.layers = keys.layers.key,
                    .tied_head = keys.tied_head.key,
                    .mlp_size = keys.mlp_size.key,
                    .expert_size = keys.experts.size.key,
                    .shared_expert_size = keys.experts.shared_size.key,
                    .expert_layer_step = keys.experts.layer_step.key,
                    .first_expert_layer = keys.experts.first_layer.key,
                    .dense_layers = keys.experts.dense_layers,
                    .window_patterns = keys.window.patterns};
  return model;
}

}  // namespace bitsift::model
