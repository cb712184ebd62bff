// GPT-2, GPT-Neo and GPT-NeoX (Pythia): LayerNorm, biases, and an MLP with no gate.

#include <cmath>

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder Gpt2() {
  return {
      .keys = {.hidden_size = {"n_embd"},
               .layers = {"n_layer"},
               .heads = {"n_head"},
               .mlp_size = {"n_inner"},
               .context = {"n_positions", 1024},
               .norm_epsilon = {"layer_norm_epsilon", 1e-5},
               .activation = {"activation_function", "gelu_new"},
               .tied_head = {"tie_word_embeddings", true},
               .qkv_bias = {.fallback = true},
               .attention_output_bias = {.fallback = true},
               .mlp_bias = {.fallback = true}},
      .model = {.norm = {.kind = NormKind::kLayer},
                .embedding = {.learned_positions = true,
                              .names = {.tokens = "wte", .positions = "wpe"}},
                .head = {.names = {.norm = "ln_f", .output = "lm_head"}},
                .checkpoint = {.body = "transformer.",
                               .layers = "h",
                               .buffers = {".attn.bias", ".attn.masked_bias"},
                               .transposed = true}},
      .attention = {.storage = AttentionSpec::QkvStorage::kConcatenated,
                    .names = {.norm = "ln_1", .qkv = {"attn.c_attn"}, .output = "attn.c_proj"}},
      .mlp = {.names = {.norm = "ln_2", .input = {"mlp.c_fc"}, .output = "mlp.c_proj"}},
  };
}

absl::StatusOr<ModelSpec> ReadGpt2(const Json& config) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, Gpt2()));
  ASSIGN_OR_RETURN(const bool by_size, GetMember<bool>(config, "scale_attn_weights", true));
  ASSIGN_OR_RETURN(const bool by_layer,
                   GetMember<bool>(config, "scale_attn_by_inverse_layer_idx", false));
  int number = 0;
  for (AttentionSpec* attention : BlocksOf<AttentionSpec>(model)) {
    const double scale = by_size ? 1 / std::sqrt(attention->head_size) : 1;
    attention->scale = static_cast<float>(by_layer ? scale / ++number : scale);
  }
  return model;
}

Decoder GptNeo() {
  Decoder decoder = Gpt2();
  DecoderKeys& keys = decoder.keys;
  keys.hidden_size = {"hidden_size"};
  keys.layers = {"num_layers"};
  keys.heads = {"num_heads"};
  keys.mlp_size = {"intermediate_size"};
  keys.context = {"max_position_embeddings", 2048};
  keys.qkv_bias = {};
  keys.window = {.size = {"window_size", 256}, .patterns = "attention_types"};
  decoder.model.checkpoint.buffers = {".attention.bias", ".attention.masked_bias"};
  decoder.model.checkpoint.transposed = false;
  decoder.attention.storage = AttentionSpec::QkvStorage::kSeparate;
  decoder.attention.names.qkv = {"attn.attention.q_proj", "attn.attention.k_proj",
                                 "attn.attention.v_proj"};
  decoder.attention.names.output = "attn.attention.out_proj";
  return decoder;
}

absl::StatusOr<ModelSpec> ReadGptNeo(const Json& config) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, GptNeo()));
  for (AttentionSpec* attention : BlocksOf<AttentionSpec>(model)) attention->scale = 1;
  return model;
}

Decoder GptNeoX() {
  return {
      .keys = {.hidden_size = {"hidden_size"},
               .layers = {"num_hidden_layers"},
               .heads = {"num_attention_heads"},
               .mlp_size = {"intermediate_size", 24576},
               .context = {"max_position_embeddings", 2048},
               .norm_epsilon = {"layer_norm_eps", 1e-5},
               .activation = {"hidden_act", "gelu"},
               .tied_head = {"tie_word_embeddings", false},
               .qkv_bias = {"attention_bias", true},
               .attention_output_bias = {"attention_bias", true},
               .mlp_bias = {.fallback = true},
               .rope = {.base = {"rotary_emb_base", 10000}, .share = {"rotary_pct", 0.25}}},
      .model = {.norm = {.kind = NormKind::kLayer},
                .embedding = {.names = {.tokens = "embed_in"}},
                .head = {.names = {.norm = "final_layer_norm", .output = "embed_out"}},
                .checkpoint = {.body = "gpt_neox.",
                               .layers = "layers",
                               .buffers = {".attention.bias", ".attention.masked_bias",
                                           "rotary_emb.inv_freq"},
                               .aliases = {{"lm_head.", "embed_out."}}}},
      .attention = {.storage = AttentionSpec::QkvStorage::kByHead,
                    .names = {.norm = "input_layernorm",
                              .qkv = {"attention.query_key_value"},
                              .output = "attention.dense"}},
      .mlp = {.names = {.norm = "post_attention_layernorm",
                        .input = {"mlp.dense_h_to_4h"},
                        .output = "mlp.dense_4h_to_h"}},
  };
}

absl::StatusOr<ModelSpec> ReadGptNeoX(const Json& config) {
  Decoder decoder = GptNeoX();
  ASSIGN_OR_RETURN(const bool parallel, GetMember<bool>(config, "use_parallel_residual", true));
  if (parallel) decoder.wiring = Wiring::kParallel;
  return ReadDecoder(config, decoder);
}

}  // namespace

std::vector<Family> GptFamilies() {
  return {{"gpt2", ReadGpt2}, {"gpt_neo", ReadGptNeo}, {"gpt_neox", ReadGptNeoX}};
}

}  // namespace bitsift::model
