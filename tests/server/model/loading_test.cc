// Checkpoints as people have them, damaged ones, and the memory plan.

#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "server/checkpoint/tensor_files.h"
#include "tests/server/model/fixtures.h"

namespace bitsift {
namespace {

using absl::StatusCode;
using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";
constexpr const char* kUp = "model.layers.1.mlp.up_proj.weight";

// A fixture to alter and then load.
class Copy {
 public:
  struct Tensor {
    std::string dtype;
    std::vector<int64_t> shape;
    std::string data;
  };

  explicit Copy(const std::string& family)
      : config(ReadJsonObject(ModelFixture(family) / "config.json").value()), family_(family) {
    const TensorFiles checkpoint = TensorFiles::Open(ModelFixture(family)).value();
    for (const auto& [name, stored] : checkpoint.tensors) {
      tensors[name] = {stored.dtype,
                       stored.shape,
                       {reinterpret_cast<const char*>(stored.data.data()), stored.data.size()}};
    }
  }

  absl::Status LoadStatus(const ModelOptions& options = {}) const {
    return TryLoad(Save(), "cpu", options).status();
  }

  std::vector<float> Scores() const {
    return Score(*Load(Save(), "cpu", {.kv_type = KvType::kF32}), ExpectedOf(family_).tokens, 149);
  }

  void ExpectOriginalScores() const {
    EXPECT_THAT(Scores(), Pointwise(FloatNear(1e-4), ExpectedOf(family_).logprobs));
  }

  const std::filesystem::path& Save() const {
    Json header = Json::object();
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      header[name] = {{"dtype", tensor.dtype},
                      {"shape", tensor.shape},
                      {"data_offsets", {data.size(), data.size() + tensor.data.size()}}};
      data += tensor.data;
    }
    const std::string text = header.dump();
    const uint64_t length = text.size();
    folder_.Write("model.safetensors",
                  std::string(reinterpret_cast<const char*>(&length), 8) + text + data);
    folder_.Write("config.json", config.dump());
    return folder_.path();
  }

  Json config;
  std::map<std::string, Tensor> tensors;

 private:
  std::string family_;
  TempFolder folder_;
};

TEST(Loading, ReadsRopeSettingsUnderTheirOldKeys) {
  Copy copy("llama");
  Json scaling = copy.config["rope_parameters"];
  copy.config.erase("rope_parameters");
  copy.config["rope_theta"] = scaling["rope_theta"].get<int>();
  scaling["type"] = scaling["rope_type"];
  scaling.erase("rope_theta");
  scaling.erase("rope_type");
  copy.config["rope_scaling"] = scaling;
  copy.config.erase("head_dim");
  copy.ExpectOriginalScores();
}

TEST(Loading, RopeSettingsUnderTheOldKeyAddToThoseUnderTheNew) {
  Copy copy("llama");
  Json scaling = copy.config["rope_parameters"];
  copy.config["rope_scaling"] = Json::object();
  copy.ExpectOriginalScores();
  copy.config["rope_parameters"] = {{"rope_type", "default"},
                                    {"rope_theta", scaling["rope_theta"]}};
  scaling.merge_patch({{"rope_theta", nullptr}, {"rope_type", nullptr}, {"type", "llama3"}});
  copy.config["rope_scaling"] = scaling;
  copy.ExpectOriginalScores();
}

TEST(Loading, NamesAConfigInUtf16) {
  const TempFolder folder;
  folder.Write("config.json", std::string_view("\xFF\xFE{\0}\0", 6));
  EXPECT_THAT(CheckModelConfig(folder.path()), IsError(StatusCode::kInvalidArgument, "UTF-16"));
}

TEST(Loading, ReadsAConfigAsWindowsSavesIt) {
  const Copy copy("qwen2");
  const TempFolder folder;
  std::string text = "\xEF\xBB\xBF";
  for (const char letter : copy.config.dump(2))
    text += letter == '\n' ? "\r\n" : std::string{letter};
  folder.Write("config.json", text);
  EXPECT_OK(CheckModelConfig(folder.path()));
}

TEST(Loading, ReadsABareModelWithItsMasks) {
  Copy copy("gpt2");
  for (const auto& [name, tensor] : std::exchange(copy.tensors, {})) {
    copy.tensors[name.substr(std::string_view("transformer.").size())] = tensor;
  }
  copy.tensors["h.0.attn.bias"] = {"BOOL", {1, 1, 2, 2}, "1011"};
  copy.tensors["h.0.attn.masked_bias"] = {"F32", {}, "1234"};
  copy.ExpectOriginalScores();
}

TEST(Loading, ATiedMatrixIsLoadedOnceUnderEitherNameOrBoth) {
  Copy copy("qwen3");
  const int64_t bytes = Load(copy.Save(), "cpu")->info().weight_bytes;
  copy.tensors[kHead] = copy.tensors[kEmbedding];
  copy.ExpectOriginalScores();
  EXPECT_EQ(Load(copy.Save(), "cpu")->info().weight_bytes, bytes);
  copy.tensors.erase(kEmbedding);
  copy.ExpectOriginalScores();
}

TEST(Loading, AStoredHeadThatDiffersIsUsedAlthoughTied) {
  Copy copy("llama");
  copy.config["tie_word_embeddings"] = true;
  copy.ExpectOriginalScores();
}

TEST(Loading, NamesAMissingTensor) {
  for (const char* name : {kHead, kUp}) {
    Copy copy("llama");
    copy.tensors.erase(name);
    EXPECT_THAT(copy.LoadStatus(),
                IsError(StatusCode::kInvalidArgument, std::string(name) + " is missing"));
  }
}

TEST(Loading, NamesAnUnknownTensor) {
  Copy copy("llama");
  copy.config["num_hidden_layers"] = 1;
  EXPECT_THAT(copy.LoadStatus(), IsError(StatusCode::kInvalidArgument,
                                         "model.layers.1.input_layernorm.weight is no part of"));
}

TEST(Loading, NamesAMisshapenTensor) {
  Copy copy("qwen2");
  copy.tensors[kUp].shape = {48, 88};
  EXPECT_THAT(copy.LoadStatus(), IsError(StatusCode::kInvalidArgument,
                                         "[48, 88], but config.json calls for [88, 48]"));
}

TEST(Loading, NamesATypeThatItCannotRead) {
  Copy copy("qwen2");
  copy.tensors[kUp].dtype = "I16";
  EXPECT_THAT(copy.LoadStatus(), IsError(StatusCode::kUnimplemented, "has the type I16"));
}

TEST(Loading, NamesATensorThatHoldsANan) {
  for (const std::string name : {kUp, "model.norm.weight"}) {
    Copy copy("qwen2");
    copy.tensors[name].data.replace(10, 2, "\xFF\x7F");
    const auto error = IsError(StatusCode::kInvalidArgument, name + ": a weight is NaN");
    EXPECT_THAT(copy.LoadStatus(), error);
    EXPECT_THAT(copy.LoadStatus({.weights = {*ParseFormat("int4")}}), error);
  }
}

TEST(Loading, RefusesSettingsByName) {
  const struct {
    const char* patch;
    StatusCode code;
    const char* message;
  } cases[] = {
      {R"({"model_type": "mamba"})", StatusCode::kUnimplemented, "architecture \"mamba\""},
      {R"({"hidden_act": "gelu"})", StatusCode::kUnimplemented, "activation \"gelu\""},
      {R"({"rope_scaling": {"type": "yarn"}})", StatusCode::kUnimplemented, "\"yarn\""},
      {R"({"partial_rotary_factor": 0.5})", StatusCode::kUnimplemented, "partial_rotary_factor"},
      {R"({"use_sliding_window": true})", StatusCode::kUnimplemented, "use_sliding_window"},
      {R"({"layer_types": ["sliding_attention"]})", StatusCode::kUnimplemented, "layer_types"},
      {R"({"quantization_config": {"quant_method": "awq"}})", StatusCode::kUnimplemented, "awq"},
      {R"({"is_causal": false})", StatusCode::kUnimplemented, "is_causal"},
      {R"({"head_dim": 12})", StatusCode::kUnimplemented, "multiple of 8"},
      {R"({"hidden_size": null})", StatusCode::kInvalidArgument, "\"hidden_size\" is missing"},
      {R"({"hidden_size": "48"})", StatusCode::kInvalidArgument, "\"hidden_size\" must be"},
      {R"({"num_attention_heads": 0})", StatusCode::kInvalidArgument, "from 1 to 1024, but is 0"},
      {R"({"num_key_value_heads": 2})", StatusCode::kInvalidArgument, "cannot share 2"},
      {R"({"vocab_size": 4294967627})", StatusCode::kInvalidArgument, "\"vocab_size\" must be"},
      {R"({"rms_norm_eps": -1})", StatusCode::kInvalidArgument, "\"rms_norm_eps\" must be"},
      {R"({"rope_parameters": {"factor": 0}})", StatusCode::kInvalidArgument, "\"factor\" must"},
      {R"({"rope_parameters": 3})", StatusCode::kInvalidArgument, "must be an object"},
  };
  for (const auto& [patch, code, message] : cases) {
    Copy copy("llama");
    copy.config.merge_patch(Json::parse(patch));
    EXPECT_THAT(CheckModelConfig(copy.Save()), IsError(code, message)) << patch;
  }
}

TEST(Loading, RefusesMixturesThatItCannotRun) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"mixtral", R"({"sliding_window": 64})", "\"sliding_window\" is not supported"},
      {"qwen3_moe", R"({"mlp_only_layers": "1"})", "must be a list"},
      {"olmoe", R"({"clip_qkv": 8})", "\"clip_qkv\" is not supported"},
      {"mixtral", R"({"num_experts_per_tok": 5})", "from 1 to 4, but is 5"},
      {"mixtral", R"({"num_local_experts": 5})", "[4, 48], but config.json calls for [5, 48]"},
      {"granitemoe", R"({"intermediate_size": 12})",
       "[5, 48, 48], but config.json calls for [5, 24, 48]"},
      {"granitemoe", R"({"logits_scaling": 0})", "\"logits_scaling\" must be a positive"},
  };
  for (const auto& [family, patch, message] : cases) {
    Copy copy(family);
    copy.config.merge_patch(Json::parse(patch));
    EXPECT_THAT(std::string(copy.LoadStatus().message()), testing::HasSubstr(message));
  }
}

TEST(Loading, StochasticRoundingFollowsItsSeed) {
  const auto scores = [](uint64_t seed) {
    const ModelOptions options{
        .weights = {.quantize = *ParseFormat("int6"), .rounding_seed = seed}};
    return Score(*Load(ModelFixture("granitemoe"), "cpu", options), ExpectedOf("granitemoe").tokens,
                 149);
  };
  EXPECT_EQ(scores(1), scores(1));
  EXPECT_NE(scores(1), scores(2));
  EXPECT_THAT(Copy("llama").LoadStatus({.weights = {.rounding_seed = 1}}),
              IsError(StatusCode::kInvalidArgument, "a format to quantize"));
}

TEST(Loading, RandomWeightsNeedOnlyAConfig) {
  for (const char* family : kFixtureFamilies) {
    const TempFolder folder;
    folder.Write("config.json", ReadFile(ModelFixture(family) / "config.json").value());
    const auto model = Load(folder.path(), "cpu", {{*ParseFormat("int4"), {}, true}});
    EXPECT_EQ(model->info().format, "int4g32");
    EXPECT_THAT(Score(*model, ExpectedOf(family).tokens, 50),
                testing::Each(testing::AllOf(testing::Gt(-30), testing::Lt(0))));
  }
}

TEST(Inspecting, TheEmbeddingAndHeadStayAtEightBitsByDefault) {
  const auto formats = [](const WeightOptions& options) {
    std::map<std::string, std::string> by_name;
    int64_t bytes = 0;
    const ModelSummary summary = InspectModel(ModelFixture("llama"), options).value();
    for (const TensorSummary& tensor : summary.tensors) {
      by_name[tensor.name] = tensor.format;
      bytes += tensor.bytes;
    }
    EXPECT_EQ(Load(ModelFixture("llama"), "cpu", {options})->info().weight_bytes, bytes);
    return by_name[kEmbedding] + " " + by_name[kUp] + " " + by_name[kHead];
  };
  EXPECT_EQ(formats({}), "bf16 bf16 bf16");
  EXPECT_EQ(formats({*ParseFormat("f32")}), "f32 f32 f32");
  EXPECT_EQ(formats({*ParseFormat("int4")}), "int4+4g32 int4g32 int4+4g32");
  EXPECT_EQ(formats({*ParseFormat("fp8"), *ParseFormat("f16")}), "f16 fp8g128 f16");
}

TEST(MemoryPlan, CountsTheScalesThatBackEndsRepeat) {
  const auto bytes = [](const char* format) {
    return Load(ModelFixture("llama"), "cpu", {{*ParseFormat(format)}})->info().weight_bytes;
  };
  EXPECT_EQ(bytes("int4g48"), bytes("int4g16"));
  EXPECT_LT(bytes("int4g32"), bytes("int4g16"));
}

TEST(MemoryPlan, TheContextShrinksToTheCacheUnlessItWasAskedFor) {
  const std::filesystem::path folder = ModelFixture("qwen3");
  const auto whole = Load(folder, "cpu", {.max_batch = 3});
  EXPECT_EQ(whole->limits().context, 512);
  EXPECT_EQ(whole->limits().pages, 3 * 512 / kPageTokens);

  const int64_t five_pages = 5 * whole->info().kv_cache_bytes / whole->limits().pages;
  EXPECT_EQ(Load(folder, "cpu", {.kv_cache_bytes = five_pages})->limits().context, 80);
  EXPECT_THAT(TryLoad(folder, "cpu", {.context = 81, .kv_cache_bytes = five_pages}).status(),
              IsError(StatusCode::kResourceExhausted, "a context of 81 tokens needs"));
}

TEST(MemoryPlan, ScratchMemoryFollowsTheShortenedContext) {
  Copy copy("qwen3");
  copy.config["max_position_embeddings"] = 1 << 24;
  const auto shortened = Load(copy.Save(), "cpu", {.kv_cache_bytes = 1 << 20});
  const auto asked = Load(copy.Save(), "cpu", {.context = shortened->limits().context});
  EXPECT_EQ(shortened->info().scratch_bytes, asked->info().scratch_bytes);
}

TEST(MemoryPlan, RefusesWhatCannotFitBeforeLoadingIt) {
  Copy copy("llama");
  EXPECT_THAT(copy.LoadStatus({.kv_cache_bytes = int64_t{1} << 50}),
              IsError(StatusCode::kResourceExhausted, "with its KV cache"));
  copy.config.merge_patch(
      {{"hidden_size", 1 << 16}, {"intermediate_size", 1 << 16}, {"num_hidden_layers", 1000}});
  EXPECT_THAT(copy.LoadStatus({.weights = {.random = true}}),
              IsError(StatusCode::kResourceExhausted, "before any KV cache"));
}

TEST(MemoryPlan, RefusesOptionsOutOfRange) {
  const Copy copy("gpt2");
  const auto invalid = [](const char* text) { return IsError(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(copy.LoadStatus({.context = 257}), invalid("own 256 tokens, but is 257"));
  EXPECT_THAT(copy.LoadStatus({.expert_cache_bytes = 1}), invalid("has no experts"));
  EXPECT_THAT(Copy("olmoe").LoadStatus({.expert_cache_bytes = 1}), invalid("only a GPU"));
  EXPECT_THAT(copy.LoadStatus({.max_batch = 0}), invalid("sequences, but has 0"));
  EXPECT_THAT(copy.LoadStatus({.step_tokens = -1}), invalid("tokens, but has -1"));
  EXPECT_THAT(copy.LoadStatus({.memory_fraction = std::nan("")}), invalid("but is nan"));
}

}  // namespace
}  // namespace bitsift
