// GPT-2, GPT-NeoX and gpt-oss.

#include <nlohmann/json.hpp>
#include <vector>

#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

GgufArchitecture Gpt2() {
  return {
      .name = "gpt2",
      .model_type = "gpt2",
      .layer_count = "n_layer",
      .sizes = {{"embedding_length", "n_embd"},
                {"feed_forward_length", "n_inner"},
                {"context_length", "n_positions"},
                {"attention.head_count", "n_head"}},
      .numbers = {{"attention.layer_norm_epsilon", "layer_norm_epsilon"}},
      .steps = {AddGgufHeads},
      .modules = {{"token_embd", "transformer.wte"},
                  {"position_embd", "transformer.wpe"},
                  {"output_norm", "transformer.ln_f"},
                  {"output", "lm_head"}},
      .layers = "transformer.h",
      .layer_modules = {{"attn_norm", "ln_1"},
                        {"attn_qkv", "attn.c_attn"},
                        {"attn_output", "attn.c_proj"},
                        {"ffn_norm", "ln_2"},
                        {"ffn_up", "mlp.c_fc"},
                        {"ffn_down", "mlp.c_proj"}},
  };
}

GgufArchitecture GptNeoX() {
  GgufArchitecture neox = GgufDecoder("gptneox", "gpt_neox");
  neox.numbers = {{"attention.layer_norm_epsilon", "layer_norm_eps"}};
  neox.flags = {{"use_parallel_residual", "use_parallel_residual"}};
  neox.rope_base = "rotary_emb_base";
  neox.rotary_fraction = "rotary_pct";
  neox.modules = {{"token_embd", "gpt_neox.embed_in"},
                  {"output_norm", "gpt_neox.final_layer_norm"},
                  {"output", "embed_out"}};
  neox.layers = "gpt_neox.layers";
  neox.layer_modules = {
      {"attn_norm", "input_layernorm"},   {"attn_qkv", "attention.query_key_value"},
      {"attn_output", "attention.dense"}, {"ffn_norm", "post_attention_layernorm"},
      {"ffn_up", "mlp.dense_h_to_4h"},    {"ffn_down", "mlp.dense_4h_to_h"}};
  neox.regroups_qkv = true;
  return neox;
}

absl::Status AddGptOssWindows(GgufSettings& settings, Json& config) {
  return AddGgufWindows(settings, config, 2);
}

GgufArchitecture GptOss() {
  using enum GgufSpecialTensor::Form;
  GgufArchitecture oss = GgufDecoder("gpt-oss", "gpt_oss");
  AddGgufExperts(oss, "num_local_experts");
  oss.sizes.erase("feed_forward_length");
  oss.sizes.insert({{"expert_feed_forward_length", "intermediate_size"},
                    {"attention.sliding_window", "sliding_window"}});
  // Older files do not say that YaRN's range is not rounded.
  oss.defaults = R"({"rope_scaling": {"rope_type": "default", "truncate": false}})";
  oss.steps.push_back(AddGptOssWindows);
  oss.ignored_keys = {"feed_forward_length"};
  oss.layer_modules["ffn_gate_inp"] = "mlp.router";
  oss.special_tensors = {{"attn_sinks.weight", {"self_attn.sinks"}},
                         {"ffn_gate_exps.bias", {"mlp.experts.gate_up_proj_bias", kAlternating}},
                         {"ffn_up_exps.bias", {"mlp.experts.gate_up_proj_bias", kAlternating}},
                         {"ffn_down_exps.bias", {"mlp.experts.down_proj_bias", kMatrix}}};
  return oss;
}

}  // namespace

std::vector<GgufArchitecture> GptArchitectures() { return {Gpt2(), GptNeoX(), GptOss()}; }

}  // namespace bitsift::checkpoint
