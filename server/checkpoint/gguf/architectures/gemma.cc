// Gemma 2, 3 and 4.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/architectures/decoder.h"

namespace bitsift::checkpoint {
namespace {

// The file lacks query_pre_attn_scalar. It is hidden_size / heads in the largest model, and the
// head size in the others.
template <int LayersOfLargest, int WindowPeriod>
absl::Status AddGemmaAttention(GgufSettings& settings, Json& config) {
  const int64_t share =
      config["hidden_size"].get<int64_t>() / config["num_attention_heads"].get<int64_t>();
  config["query_pre_attn_scalar"] =
      settings.layers() == LayersOfLargest ? share : config["head_dim"].get<int64_t>();
  return AddGgufWindows(settings, config, WindowPeriod);
}

GgufArchitecture Gemma(std::string_view name, std::string_view model_type) {
  GgufArchitecture gemma = GgufDecoder(name, model_type);
  gemma.optional_sizes["attention.sliding_window"] = "sliding_window";
  gemma.numbers["final_logit_softcapping"] = "final_logit_softcapping";
  UseSandwichNames(gemma);
  return gemma;
}

GgufArchitecture Gemma2() {
  GgufArchitecture gemma = Gemma("gemma2", "gemma2");
  gemma.numbers["attn_logit_softcapping"] = "attn_logit_softcapping";
  gemma.defaults =
      R"({"sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30})";
  gemma.steps.push_back(AddGemmaAttention<46, 2>);
  gemma.adds_one_to_norms = true;
  return gemma;
}

// Ollama's own conversion leaves out the RoPE scaling and the chat template.
absl::Status RefuseOllamaGemma(GgufSettings& settings, Json& /*config*/) {
  if (!settings.Has("rope.global.freq_base")) return absl::OkStatus();
  return absl::UnimplementedError(
      "Ollama's conversion of Gemma 3 is not supported: use a file made by llama.cpp");
}

GgufArchitecture Gemma3() {
  GgufArchitecture gemma = Gemma("gemma3", "gemma3_text");
  gemma.numbers["rope.freq_base_swa"] = "rope_local_base_freq";
  gemma.defaults = R"({"rope_theta": 1e6, "rope_local_base_freq": 10000})";
  gemma.steps = {RefuseOllamaGemma, AddGgufHeads, AddGgufRope, AddGemmaAttention<62, 6>};
  gemma.adds_one_to_norms = true;
  return gemma;
}

// The file's plain keys are those of the full layers, and config.json's are those of the others.
absl::Status AddGemma4Heads(GgufSettings& settings, Json& config) {
  RETURN_IF_ERROR(AddGgufHeads(settings, config));
  RETURN_IF_ERROR(AddGgufWindows(settings, config, 6));
  const Json full_size = config["head_dim"];
  ASSIGN_OR_RETURN(config["head_dim"], settings.GetSize("attention.key_length_swa"));
  ASSIGN_OR_RETURN(const int64_t values, settings.GetSize("attention.value_length_swa"));
  if (config["head_dim"] != values)
    return settings.Refuse("attention.value_length_swa", "it differs from the length of keys");
  config["global_head_dim"] = full_size;
  RETURN_IF_ERROR(AddGgufRopeByLayerType(settings, config));
  config.erase("global_head_dim");

  ASSIGN_OR_RETURN(const std::vector<int64_t> heads, settings.GetEach("attention.head_count_kv"));
  Json full_layers = Json::object();
  for (int64_t layer = 0; layer < settings.layers(); ++layer) {
    if (config["layer_types"][layer] != "full_attention") {
      config["num_key_value_heads"] = heads[layer];
      continue;
    }
    // Later layers may have no keys either, and read this one's.
    if (full_layers.empty()) {
      config["attention_k_eq_v"] = settings.FindTensor(layer, "attn_k.weight") != nullptr &&
                                   settings.FindTensor(layer, "attn_v.weight") == nullptr;
    }
    full_layers[std::to_string(layer)] = {{"head_dim", full_size},
                                          {"num_key_value_heads", heads[layer]}};
  }
  config["per_layer_config"] = full_layers;
  return absl::OkStatus();
}

// The tensors' shapes must then agree with these, layer by layer.
absl::Status AddGemma4Widths(GgufSettings& settings, Json& config) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, settings.GetEach("feed_forward_length"));
  config["intermediate_size"] = sizes.front();
  config["use_double_wide_mlp"] = sizes.back() != sizes.front();
  config["enable_moe_block"] = config.contains("num_experts");
  config["vocab_size_per_layer_input"] = config.value("vocab_size", int64_t{0});
  return absl::OkStatus();
}

GgufArchitecture Gemma4() {
  GgufArchitecture gemma = Gemma("gemma4", "gemma4_text");
  gemma.sizes.erase("feed_forward_length");
  gemma.sizes["attention.sliding_window"] = "sliding_window";
  gemma.optional_sizes = {{"attention.shared_kv_layers", "num_kv_shared_layers"},
                          {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
                          {"expert_count", "num_experts"},
                          {"expert_used_count", "top_k_experts"},
                          {"expert_feed_forward_length", "moe_intermediate_size"}};
  gemma.defaults = R"({"hidden_size_per_layer_input": 0, "rope_theta": 1e6,
      "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}}})";
  gemma.steps = {AddGemma4Heads, AddGemma4Widths};
  gemma.modules.insert({{"per_layer_token_embd", "model.embed_tokens_per_layer"},
                        {"per_layer_model_proj", "model.per_layer_model_projection"},
                        {"per_layer_proj_norm", "model.per_layer_projection_norm"}});
  gemma.layer_modules.insert({{"inp_gate", "per_layer_input_gate"},
                              {"proj", "per_layer_projection"},
                              {"post_norm", "post_per_layer_input_norm"},
                              {"ffn_gate_inp", "router.proj"},
                              {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
                              {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                              {"post_ffw_norm_2", "post_feedforward_layernorm_2"}});
  gemma.stacked_modules = {{"ffn_gate_exps", "experts.%d.gate_proj"},
                           {"ffn_up_exps", "experts.%d.up_proj"},
                           {"ffn_down_exps", "experts.%d.down_proj"}};
  // With NVFP4 the last also holds the scales of the down matrices, which it multiplies anyway.
  gemma.special_tensors = {{"layer_output_scale.weight", {"layer_scalar"}},
                           {"ffn_gate_inp.scale", {"router.scale"}},
                           {"ffn_down_exps.scale", {"router.per_expert_scale"}}};
  return gemma;
}

}  // namespace

std::vector<GgufArchitecture> GemmaArchitectures() { return {Gemma2(), Gemma3(), Gemma4()}; }

}  // namespace bitsift::checkpoint
