// Qwen2 and Qwen3, with and without experts, and their successors, which have Gated DeltaNet in
// most layers. Qwen3.6 and 3.8 have the types of Qwen3.5.

#include "server/model/families/config/recurrent_config.h"
#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder Qwen2() {
  Decoder decoder = LlamaDecoder();
  DecoderKeys& keys = decoder.keys;
  keys.mlp_size.fallback = 22016;
  keys.context.fallback = 32768;
  keys.qkv_bias = {.fallback = true};
  keys.attention_output_bias = {.fallback = false};
  keys.mlp_bias = {.fallback = false};
  keys.window = {.size = {"sliding_window", 4096},
                 .enabled = {"use_sliding_window", false},
                 .first_layer = {"max_window_layers", 28}};
  return decoder;
}

Decoder Qwen3() {
  Decoder decoder = Qwen2();
  DecoderKeys& keys = decoder.keys;
  keys.head_size.fallback = 128;
  keys.qkv_bias = {"attention_bias", false};
  keys.attention_output_bias = {"attention_bias", false};
  decoder.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  return decoder;
}

Decoder Qwen3Moe() {
  Decoder decoder = Qwen3();
  DecoderKeys& keys = decoder.keys;
  keys.head_size.fallback = 0;
  keys.mlp_size.fallback = 6144;
  keys.window.first_layer = {};
  keys.experts = {.count = 128,
                  .choices = {"num_experts_per_tok", 8},
                  .size = {"moe_intermediate_size", 768},
                  .renormalize = {"norm_topk_prob", false},
                  .layer_step = {"decoder_sparse_step", 1},
                  .dense_layers = "mlp_only_layers"};
  return decoder;
}

// The text model of a Qwen-VL.
template <Decoder (*Base)()>
Decoder Visual() {
  Decoder decoder = Base();
  decoder.keys.rope.has_mrope = true;
  return decoder;
}

Decoder Qwen2Vl() {
  Decoder decoder = Visual<Qwen2>();
  decoder.keys.vocabulary.fallback = 152064;
  decoder.keys.norm_epsilon.fallback = 1e-5;
  decoder.keys.rope.base.fallback = 1e6;
  return decoder;
}

Decoder Qwen3Vl() {
  Decoder decoder = Visual<Qwen3>();
  decoder.keys.context.fallback = 128000;
  decoder.keys.rope.base.fallback = 500000;
  return decoder;
}

Decoder Qwen3VlMoe() {
  Decoder decoder = Visual<Qwen3Moe>();
  decoder.keys.context.fallback = 128000;
  decoder.keys.rope.base.fallback = 500000;
  decoder.keys.experts.renormalize = {.fallback = true};
  decoder.mixture.storage = MixtureSpec::Storage::kTransposed;
  return decoder;
}

Decoder Qwen35() {
  Decoder decoder = Visual<Qwen3>();
  DecoderKeys& keys = decoder.keys;
  keys.vocabulary.fallback = 248320;
  keys.kv_heads.fallback = 4;
  keys.head_size.fallback = 256;
  keys.mlp_size.fallback = 12288;
  keys.qkv_bias = keys.attention_output_bias = {};
  keys.unsupported = {"attention_bias"};
  keys.expected = R"({"attn_output_gate": true, "hidden_act": "silu"})";
  keys.rope.share = {"partial_rotary_factor", 0.25};
  keys.window = {.has_recurrent_layers = true};
  decoder.model.norm.offset = 1;
  decoder.model.mtp = {.prefix = "mtp.",
                       .join = {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"},
                       .head = {.norm = "norm", .output = "lm_head"}};
  decoder.model.checkpoint.other_parts = {"mtp.", "model.visual."};
  decoder.model.checkpoint.aliases = {{"model.language_model.", "model."}};
  decoder.attention.gate = AttentionSpec::Gate::kInQueries;
  return decoder;
}

Decoder Qwen35Moe() {
  Decoder decoder = Qwen35();
  decoder.keys.kv_heads.fallback = 2;
  decoder.keys.experts = {.count = 256,
                          .choices = {"num_experts_per_tok", 8},
                          .size = {"moe_intermediate_size", 512},
                          .shared_size = {"shared_expert_intermediate_size", 512}};
  decoder.mixture.shared = {.names = kSharedExpert};
  decoder.mixture.shared_gate = true;
  decoder.mixture.names.shared_gate = "mlp.shared_expert_gate";
  return decoder;
}

Decoder Qwen3Next() {
  Decoder decoder = Qwen35Moe();
  DecoderKeys& keys = decoder.keys;
  keys.vocabulary.fallback = 151936;
  keys.mlp_size.fallback = 5632;
  keys.experts.count = 512;
  keys.experts.choices.fallback = 10;
  keys.experts.renormalize.key = "norm_topk_prob";
  keys.experts.layer_step.key = "decoder_sparse_step";
  keys.experts.dense_layers = "mlp_only_layers";
  return decoder;
}

template <Decoder (*Describe)(), bool Fused = false>
absl::StatusOr<ModelSpec> ReadWithDeltaNet(const Json& config) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, Describe()));
  // `transformers` ignores this, and vLLM follows it.
  ASSIGN_OR_RETURN(const std::string gate,
                   GetMember<std::string>(config, "output_gate_type", "silu"));
  if (gate != "silu" && gate != "swish")
    return Unsupported(R"("output_gate_type" is "%.60s": expected silu or swish)", gate);
  DeltaNetSpec net{.fuses_gates = Fused,
                   .fuses_steps = Fused,
                   .names = {.norm = "input_layernorm",
                             .qkv = "linear_attn.in_proj_qkv",
                             .gates = "linear_attn.in_proj_z",
                             .strengths = "linear_attn.in_proj_b",
                             .steps = "linear_attn.in_proj_a",
                             .fused_qkv_and_gates = "linear_attn.in_proj_qkvz",
                             .fused_strengths_and_steps = "linear_attn.in_proj_ba",
                             .convolution = "linear_attn.conv1d",
                             .log_rates = "linear_attn.A_log",
                             .step_biases = "linear_attn.dt_bias",
                             .inner_norm = "linear_attn.norm",
                             .output = "linear_attn.out_proj"}};
  ASSIGN_OR_RETURN(net.shape,
                   ReadRecurrence(config, {.heads = {"linear_num_value_heads", 32},
                                           .key_heads = {"linear_num_key_heads", 16},
                                           .key_size = {"linear_key_head_dim", 128},
                                           .value_size = {"linear_value_head_dim", 128}}));
  ASSIGN_OR_RETURN(net.taps, ReadTaps(config, {"linear_conv_kernel_dim", 4}));
  // Our own key, for the order in which a GGUF file has the value heads.
  ASSIGN_OR_RETURN(net.tiled_heads, GetMember<bool>(config, "linear_value_heads_tiled", false));
  ASSIGN_OR_RETURN(const int period, GetSize(config, {"full_attention_interval", 4}, kMaxLayers));
  RETURN_IF_ERROR(
      AddRecurrentBlocks(config, net, [&](int layer) { return (layer + 1) % period != 0; }, model));
  return model;
}

}  // namespace

std::vector<Family> QwenFamilies() {
  return {{"qwen2", ReadAs<Qwen2>},
          {"qwen2_vl_text", ReadAs<Qwen2Vl>},
          {"qwen2_5_vl_text", ReadAs<Qwen2Vl>},
          {"qwen3", ReadAs<Qwen3>},
          {"qwen3_moe", ReadAs<Qwen3Moe>},
          {"qwen3_vl_text", ReadAs<Qwen3Vl>},
          {"qwen3_vl_moe_text", ReadAs<Qwen3VlMoe>},
          {"qwen3_next", ReadWithDeltaNet<Qwen3Next, /*Fused=*/true>},
          {"qwen3_5_text", ReadWithDeltaNet<Qwen35>},
          {"qwen3_5_moe_text", ReadWithDeltaNet<Qwen35Moe>}};
}

}  // namespace bitsift::model
