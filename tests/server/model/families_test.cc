// The settings and names that the recent families' published files have, and malformed ones.

#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "server/model/families/families.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {
namespace {

constexpr auto kNotSupported = absl::StatusCode::kUnimplemented;

void ExpectScoresOf(const std::string& family, const std::filesystem::path& folder) {
  const auto model = TryLoad(folder, "cpu", {.kv_type = KvType::kF32});
  ASSERT_TRUE(model.ok()) << model.status();
  const Expected expected = ExpectedOf(family);
  EXPECT_THAT(Score(**model, expected.tokens, 149),
              testing::Pointwise(testing::FloatNear(1e-4), expected.logprobs));
}

absl::Status CheckPatched(const std::string& family, const char* patch) {
  Json config = ReadJsonObject(ModelFixture(family) / "config.json").value();
  config.merge_patch(Json::parse(patch));
  const TempFolder folder;
  folder.Write("config.json", config.dump());
  return CheckModelConfig(folder.path());
}

TEST(Families, ReadOtherSpellingsOfTheSameModel) {
  const std::pair<const char*, const char*> cases[] = {
      {"qwen3_5", R"({"text_config": {"attn_output_gate": true, "output_gate_type": "swish",
          "mlp_only_layers": [], "mtp_num_hidden_layers": 1}})"},
      {"qwen3_vl", R"({"text_config": {"rope_parameters": null, "rope_theta": 700, "rope_scaling":
          {"rope_type": "default", "mrope_interleaved": true, "mrope_section": [4, 2, 2]}}})"},
      {"gemma4", R"({"text_config": {"per_layer_config": null, "global_head_dim": 32,
          "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}})"},
      {"gemma4", R"({"model_type": "gemma4_unified",
          "text_config": {"model_type": "gemma4_unified_text"}})"},
      {"deepseek_v3", R"({"model_type": "kimi_k2", "scoring_func": "sigmoid",
          "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 0})"},
      {"glm4_moe_lite", R"({"mlp_layer_types": null, "first_k_dense_replace": 1,
          "partial_rotary_factor": 1.0})"},
      {"laguna", R"({"rope_parameters": {"original_max_position_embeddings": 4096},
          "gating": "per-head", "mlp_only_layers": [0], "norm_topk_prob": true})"},
      {"lfm2", R"({"block_ff_dim": 55, "intermediate_size": 40, "tie_embedding": true})"},
      {"granite_mamba", R"({"num_experts_per_tok": 0})"},
      {"nemotron_h", R"({"layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"],
          "time_step_limit": [0.0, 1e308], "head_dim": null, "attention_head_dim": 16})"},
  };
  for (const auto& [family, patch] : cases) {
    SCOPED_TRACE(patch);
    ModelCopy copy(ModelFixture(family));
    copy.config.merge_patch(Json::parse(patch));
    ExpectScoresOf(family, copy.Save());
  }
}

TEST(Families, ReadAQwen2VlThatHasNoTextConfig) {
  ModelCopy copy(ModelFixture("qwen2_5_vl"));
  copy.config = Json(copy.config["text_config"]);
  copy.config.merge_patch(Json::parse(R"({"model_type": "qwen2_5_vl", "layer_types": null,
      "sliding_window": 21, "rope_parameters": null, "rope_theta": 700.0,
      "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}})"));
  ExpectScoresOf("qwen2_5_vl", copy.Save());
}

TEST(Families, ReadKimiAsTransformersSavesIt) {
  ModelCopy copy(ModelFixture("deepseek_v3"));
  copy.config = {{"model_type", "kimi_k25"}, {"text_config", copy.config}};
  for (auto& [name, tensor] : std::exchange(copy.tensors, {}))
    copy.tensors["language_model." + absl::StrReplaceAll(name, {{"layers", "blocks"}})] = tensor;
  ExpectScoresOf("deepseek_v3", copy.Save());
}

TEST(Families, ReadPythonsBareInfinity) {
  ModelCopy copy(ModelFixture("nemotron_h"));
  copy.config["note"] = "a \" and Infinity in a string";
  const std::string text =
      absl::StrReplaceAll(copy.config.dump(), {{R"({"__float__":"Infinity"})", "Infinity"}});
  ASSERT_THAT(text, testing::HasSubstr("[0.0,Infinity]"));
  const std::filesystem::path folder = copy.Save();
  copy.folder.Write("config.json", text);
  EXPECT_EQ(ReadJsonObject(folder / "config.json").value(), copy.config);
  ExpectScoresOf("nemotron_h", folder);

  copy.folder.Write("config.json", absl::StrReplaceAll(text, {{",Infinity", ",-Infinity"}}));
  EXPECT_THAT(CheckModelConfig(folder), IsError(kInvalid, "not valid JSON"));
}

TEST(Families, Gemma4sExpertsAlwaysHaveAnMlpBesideThem) {
  ModelCopy copy(ModelFixture("gemma4"));
  copy.config["text_config"]["intermediate_size"] = nullptr;
  EXPECT_THAT(TryLoad(copy.Save(), "reference"), IsError(kInvalid, "calls for [9216, 48]"));
}

TEST(Families, Lfm3HasItsUsualPatternOfLayers) {
  ModelCopy copy(ModelFixture("lfm3"));
  copy.config.merge_patch({{"layer_types", nullptr}, {"num_hidden_layers", 7}});
  std::vector<int> windows;
  const ModelSpec model = Require(ParseModelSpec(copy.config));
  for (const LayerSpec& layer : model.layers) {
    const AttentionSpec* attention = FindBlock<AttentionSpec>(layer);
    windows.push_back(attention != nullptr ? attention->window : -1);
  }
  EXPECT_THAT(windows, testing::ElementsAre(-1, -1, 0, -1, 21, -1, 0));
}

TEST(Families, AHybridSaysWhatItsStateTakes) {
  const std::filesystem::path folder = ModelFixture("qwen3_5");
  EXPECT_THAT(TryLoad(folder, "cpu", {.kv_cache_bytes = 100 << 10}),
              IsError(absl::StatusCode::kResourceExhausted, "recurrent state and a snapshot"));
  EXPECT_THAT(Load(folder, "cpu", {.kv_cache_bytes = 1 << 20})->info().notes,
              testing::Contains(testing::EndsWith("0.0625 MiB, and the KV cache has room for 15")));
}

TEST(Families, RefuseMalformedSettings) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"qwen3_5", R"({"text_config": 3})", "\"text_config\" must be an object"},
      {"qwen3_next", R"({"linear_num_key_heads": 3})", "a multiple of \"linear_num_key_heads\""},
      {"qwen3_next", R"({"full_attention_interval": 0})", "\"full_attention_interval\" must be"},
      {"qwen3_next", R"({"layer_types": ["linear_attention"]})", "describes 1 layers"},
      {"qwen3_next", R"({"shared_expert_intermediate_size": -1})", "must be from 0"},
      {"gemma4_text", R"({"num_kv_shared_layers": 3})", "no earlier layer of its kind"},
      {"gemma4_text", R"({"hidden_size_per_layer_input": "8"})", "must be a 64-bit integer"},
      {"gemma4_text", R"({"rope_parameters": {"full_attention": {"partial_rotary_factor": 2}}})",
       "must be at most 1"},
      {"gemma4", R"({"text_config": {"top_k_experts": null}})", "\"top_k_experts\" is missing"},
      {"gemma4", R"({"text_config": {"per_layer_config": {"1": {"num_key_value_heads": 3}}}})",
       "cannot share 3"},
      {"gpt_oss", R"({"num_experts_per_tok": 6})", "from 1 to 5, but is 6"},
      {"lfm2", R"({"layer_types": null, "full_attn_idxs": 1})", "must be a list"},
      {"lfm2", R"({"block_ffn_dim_multiplier": 1e8})", "the MLP's adjusted size"},
      {"smollm3", R"({"no_rope_layers": [1, "0"]})", "no_rope_layers[1]"},
      {"muse_glimmer", R"({"text_config": {"qk_scale_factor": 0}})", "\"qk_scale_factor\" must"},
      {"olmo3", R"({"rope_parameters": {"factor": 8}})", "by type of layer"},
      {"minimax_m2", R"({"rotary_dim": 25})", "\"rotary_dim\" must be from 1 to 24"},
      {"laguna", R"({"num_attention_heads_per_layer": [3, 0]})", "but has 0"},
      {"laguna", R"({"mlp_layer_types": ["dense", "moe"]})", "expected dense or sparse"},
      {"deepseek_v3", R"({"n_group": 3})", "8 experts cannot form 3 equal groups"},
      {"deepseek_v3", R"({"topk_group": 5})", "\"topk_group\" must be from 1 to 4"},
      {"deepseek_v3", R"({"q_lora_rank": -1})", "\"q_lora_rank\" must be"},
      {"glm4_moe", R"({"routed_scaling_factor": 0})", "must be a positive number"},
      {"nemotron_h", R"({"layers_block_type": null, "hybrid_override_pattern": "MX"})",
       "of M, *, - and E"},
      {"nemotron_h", R"({"layers_block_type": []})", "an M or a * among them"},
      {"nemotron_h", R"({"n_groups": 3})", "a multiple of \"n_groups\""},
      {"granitemoehybrid", R"({"mamba_n_heads": 0})", "\"mamba_n_heads\" must be from 1"},
  };
  for (const auto& [family, patch, message] : cases)
    EXPECT_THAT(CheckPatched(family, patch), IsError(kInvalid, message)) << patch;
}

TEST(Families, RefuseSettingsThatChangeTheMathematics) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"qwen3_next", R"({"output_gate_type": "sigmoid"})", "\"output_gate_type\" is \"sigmoid\""},
      {"qwen3_next", R"({"attn_output_gate": false})", "\"attn_output_gate\" is false"},
      {"qwen3_next", R"({"linear_conv_kernel_dim": 1})", "\"linear_conv_kernel_dim\" must be"},
      {"qwen3_next", R"({"linear_key_head_dim": 12})", "\"linear_key_head_dim\" must be a"},
      {"gemma4_text", R"({"use_bidirectional_attention": "all"})", "bidirectional"},
      {"gemma4_text", R"({"per_layer_config": {"0": {"head_dim": 8}}})", "all the full layers"},
      {"gemma4_text", R"({"vocab_size_per_layer_input": 300})", "equal to \"vocab_size\""},
      {"nemotron_h", R"({"mamba_dt_limit": [0, 5]})", "\"mamba_dt_limit\" is [0,5]"},
      {"gpt_oss", R"({"swiglu_limit": 10})", "\"swiglu_limit\" is 10"},
      {"minimax_m2", R"({"qk_norm_type": "per_head"})", "\"qk_norm_type\" is"},
      {"laguna", R"({"gating": false})", "\"gating\" is false"},
      {"laguna", R"({"swa_attention_sink_enabled": true})", "\"swa_attention_sink_enabled\""},
      {"laguna", R"({"swa_rope_parameters": {"rope_theta": 1}})", "\"swa_rope_parameters\""},
      {"deepseek_v3", R"({"scoring_func": "softmax"})", "\"scoring_func\" is \"softmax\""},
      {"deepseek_v3", R"({"kv_lora_rank": 4096})", "\"kv_lora_rank\" must be a multiple"},
      {"nemotron_h", R"({"layers_block_type": ["mamba", 3]})", "\"layers_block_type\" has 3"},
      {"nemotron_h", R"({"time_step_limit": [0, 100]})", "\"time_step_limit\" is [0,100]"},
      {"granite_mamba", R"({"time_step_limit": [0.001, 1e308]})", "\"time_step_limit\" is"},
      {"granite_mamba", R"({"time_step_limit": "none"})", "\"time_step_limit\" is"},
  };
  for (const auto& [family, patch, message] : cases)
    EXPECT_THAT(CheckPatched(family, patch), IsError(kNotSupported, message)) << patch;
}

// DeepSeek V4 and others also ship in formats that are refused, which matters less.
TEST(Families, SayWhatAMissingOneNeeds) {
  const std::pair<const char*, const char*> cases[] = {
      {"deepseek_v32", "an indexer"},          {"deepseek_v4", "a compressed KV cache"},
      {"glm_moe_dsa", "an indexer"},           {"glm5_next", "several residual streams"},
      {"kimi_linear", "Kimi Delta Attention"}, {"kimi_k3", "residual connections across layers"},
      {"llama4", "chunked attention"},         {"llama4_text", "chunked attention"},
      {"minimax_m3_vl", "an indexer"},         {"qwen4", "several residual streams"},
      {"qwen4_exp", "n-gram embeddings"},      {"qwen4_moe", "n-gram embeddings"},
  };
  for (const auto& [type, needs] : cases) {
    Json config = {{"model_type", type}};
    config["quantization_config"] = {{"quant_method", "fp8"}, {"expert_dtype", "fp4"}};
    const TempFolder folder;
    folder.Write("config.json", config.dump());
    EXPECT_THAT(CheckModelConfig(folder.path()), IsError(kNotSupported, needs)) << type;
  }
}

}  // namespace
}  // namespace bitsift::model
