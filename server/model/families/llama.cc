// Llama, and the families that differ from it by little more than their defaults.

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder Mistral() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 8;
  keys.mlp_size.fallback = 14336;
  keys.context.fallback = 131072;
  keys.qkv_bias = keys.attention_output_bias = keys.mlp_bias = {};
  keys.window.size = {"sliding_window", 4096};
  return decoder;
}

Decoder Ministral3() {
  Decoder decoder = Mistral();
  DecoderKeys& keys = decoder.keys;
  keys.vocabulary.fallback = 131072;
  keys.head_size.fallback = 128;
  keys.context.fallback = 262144;
  keys.norm_epsilon.fallback = 1e-5;
  keys.window.size.fallback = 0;
  keys.rope.scales_queries = true;
  keys.rope.defaults = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
      "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})";
  return decoder;
}

// In "no_rope_layers", 1 means that a layer has RoPE.
absl::StatusOr<ModelSpec> ReadSmolLm3(const Json& config) {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.vocabulary.fallback = 128256;
  keys.kv_heads.fallback = 4;
  keys.context.fallback = 32768;
  keys.tied_head.fallback = true;
  keys.rope.base.fallback = 2e6;
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, decoder));
  ASSIGN_OR_RETURN(const int period, GetSize(config, {"no_rope_layer_interval", 4}, kMaxLayers));
  ASSIGN_OR_RETURN(const std::vector<int64_t> turns,
                   GetForEachLayer<int64_t>(config, "no_rope_layers", model.layer_count(),
                                            [&](int layer) { return (layer + 1) % period; }));
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    if (turns[layer] == 0) FindBlock<AttentionSpec>(model.layers[layer])->rope.reset();
  }
  return model;
}

Decoder Mixtral() {
  Decoder decoder = Mistral();
  DecoderKeys& keys = decoder.keys;
  keys.norm_epsilon.fallback = 1e-5;
  keys.rope.base.fallback = 1e6;
  keys.window.size.fallback = 0;
  keys.experts = {8, {"num_experts_per_tok", 2}, {"intermediate_size", 14336}};
  decoder.mixture.names = {.norm = decoder.mlp.names.norm,
                           .router = "block_sparse_moe.gate",
                           .experts = "block_sparse_moe.experts",
                           .input = {"w1", "w3"},
                           .output = "w2"};
  return decoder;
}

Decoder Phi3() {
  Decoder decoder = Mistral();
  DecoderKeys& keys = decoder.keys;
  keys.kv_heads.fallback = 0;
  keys.mlp_size.fallback = 8192;
  keys.context.fallback = 4096;
  keys.norm_epsilon.fallback = 1e-5;
  keys.rope.share.key = "partial_rotary_factor";
  keys.rope.original_context = 4096;
  keys.window.size.fallback = 0;
  decoder.attention.storage = AttentionSpec::QkvStorage::kConcatenated;
  decoder.attention.names.qkv = {"self_attn.qkv_proj"};
  decoder.mlp.names.input = {"mlp.gate_up_proj"};
  return decoder;
}

}  // namespace

Decoder LlamaDecoder() {
  return {
      .keys = {.hidden_size = {"hidden_size"},
               .layers = {"num_hidden_layers"},
               .heads = {"num_attention_heads"},
               .kv_heads = {"num_key_value_heads"},
               .head_size = {"head_dim"},
               .mlp_size = {"intermediate_size", 11008},
               .context = {"max_position_embeddings", 2048},
               .norm_epsilon = {"rms_norm_eps", 1e-6},
               .activation = {"hidden_act", "silu"},
               .tied_head = {"tie_word_embeddings", false},
               .qkv_bias = {"attention_bias", false},
               .attention_output_bias = {"attention_bias", false},
               .mlp_bias = {"mlp_bias", false}},
      .model = {.embedding = {.names = {.tokens = "embed_tokens"}},
                .head = {.names = {.norm = "norm", .output = "lm_head"}},
                .checkpoint = {.body = "model.",
                               .layers = "layers",
                               .buffers = {"rotary_emb.inv_freq"},
                               // Stacks of experts are bare tensors.
                               .endings = {{"_proj", "_proj.weight"},
                                           {"_proj_bias", "_proj.bias"}}}},
      .attention = {.names = {.norm = "input_layernorm",
                              .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                              .query_norm = "self_attn.q_norm",
                              .key_norm = "self_attn.k_norm",
                              .gate = "self_attn.g_proj",
                              .output = "self_attn.o_proj"}},
      .mlp = {.gated = true,
              .names = {.norm = "post_attention_layernorm",
                        .input = {"mlp.gate_proj", "mlp.up_proj"},
                        .output = "mlp.down_proj"}},
      .mixture = {.names = {.norm = "post_attention_layernorm",
                            .router = "mlp.gate",
                            .experts = "mlp.experts",
                            .input = {"gate_proj", "up_proj"},
                            .output = "down_proj"}},
  };
}

std::vector<Family> LlamaFamilies() {
  return {{"llama", ReadAs<LlamaDecoder>},
          {"mistral", ReadAs<Mistral>},
          {"ministral", ReadAs<Mistral>},  // a Mistral that has "layer_types"
          {"ministral3", ReadAs<Ministral3>},
          {"mixtral", ReadAs<Mixtral>},
          {"phi3", ReadAs<Phi3>},
          {"smollm3", ReadSmolLm3}};
}

}  // namespace bitsift::model
