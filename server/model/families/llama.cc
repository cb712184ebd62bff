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

Decoder Mixtral() {
  Decoder decoder = Mistral();
  DecoderKeys& keys = decoder.keys;
  keys.norm_epsilon.fallback = 1e-5;
  keys.rope.base.fallback = 1e6;
  keys.window.size.fallback = 0;
  keys.experts = {8, {"num_experts_per_tok", 2}, {"intermediate_size", 14336}};
  decoder.mixture.names = {.norm = decoder.mlp.names.norm,
                           .router = "block_sparse_moe.gate",
                           .each = "block_sparse_moe.experts",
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
                               .buffers = {"rotary_emb.inv_freq"}}},
      .attention = {.names = {.norm = "input_layernorm",
                              .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                              .query_norm = "self_attn.q_norm",
                              .key_norm = "self_attn.k_norm",
                              .output = "self_attn.o_proj"}},
      .mlp = {.gated = true,
              .names = {.norm = "post_attention_layernorm",
                        .input = {"mlp.gate_proj", "mlp.up_proj"},
                        .output = "mlp.down_proj"}},
      .mixture = {.names = {.norm = "post_attention_layernorm",
                            .router = "mlp.gate",
                            .each = "mlp.experts",
                            .input = {"gate_proj", "up_proj"},
                            .output = "down_proj"}},
  };
}

std::vector<Family> LlamaFamilies() {
  return {{"llama", ReadAs<LlamaDecoder>},
          {"mistral", ReadAs<Mistral>},
          {"ministral", ReadAs<Mistral>},  // a Mistral that has "layer_types"
          {"mixtral", ReadAs<Mixtral>},
          {"phi3", ReadAs<Phi3>}};
}

}  // namespace bitsift::model
